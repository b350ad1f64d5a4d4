"""Deciding, before any weights load, whether a job runs resident, runs streamed, or cannot run here."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from headshear.admission.edits import obstacle as unfitness
from headshear.evaluate.task import Task
from headshear.execution.workload import Workload
from headshear.jobs.job import Job
from headshear.jobs.models import LiveModel, ModelSource
from headshear.jobs.resources.footprint import Footprint, footprint
from headshear.models import part_sizes, tensor_bytes
from headshear.models.anatomy import Model, shares_keys
from headshear.recipes.schema import RECIPE_VERSION, Recipe
from headshear.system import Compute, InputError, log, shown_size, warn
from headshear.system.capacity import HOST_VARIABLE, MEMORY_VARIABLE, disk_of, usable_host_memory, usable_memory
from headshear.system.devices import pick_device
from headshear.system.disk_cache.folder import cache_root
from headshear.system.processes import count_here, gathered, writes_output


def _needs_whole_model(recipe: Recipe) -> str | None:
    if recipe.recover is not None:
        return "recovery"
    return next((f"the {task.task} task" for task in recipe.evaluate if task.when_streamed == "refused"), None)


def _unstreamable(model: Model) -> str | None:
    if shares_keys(model):
        return "its layers share keys, whose gradients do not pass from one layer at a time to the next"
    return unfitness(model, "streaming")


def require_streamable(recipe: Recipe, job: Job) -> None:
    if job.stream and (whole := _needs_whole_model(recipe)):
        raise InputError(f"{whole} needs the whole model in memory. Leave it out, or do not stream.", "stream")


def workload(model: Model, recipe: Recipe, job: Job, streamed: bool) -> Workload:
    return Workload(model, recipe.compute(job.batch_size), pick_device(job.device), streamed)


def expected_footprint(model: Model, recipe: Recipe, job: Job) -> Footprint:
    """The footprint of the way in which the job would run. It streams if asked to, or if that is the only way."""
    device, resident = pick_device(job.device), footprint(workload(model, recipe, job, streamed=False), recipe)
    stream = job.stream
    if stream and (reason := _unstreamable(model)):
        raise InputError(f"this model cannot be streamed: {reason}. Leave --stream out.", "stream")
    if stream is None:
        too_large = any(gathered([resident.peak > usable_memory(device) or bool(_host_shortfall(resident))]))
        stream = too_large and job.device_map is None and not _needs_whole_model(recipe) and not _unstreamable(model)
    return footprint(workload(model, recipe, job, streamed=True), recipe) if stream else resident


def _itemised(sizes: dict[str, int]) -> str:
    parts = "; ".join(f"{name} {shown_size(size)}" for name, size in sizes.items() if size)
    return f"{shown_size(sum(sizes.values()))} ({parts})"


def _host_shortfall(need: Footprint) -> str | None:
    if not need.host or sum(need.host.values()) <= (usable := usable_host_memory()):
        return None
    return (
        f"memory: the job needs about {_itemised(need.host)} of the host's, and {shown_size(usable)} "
        f"is usable. Free some{', or pass --stream' * (not need.streamed)}. "
        f"If there is more than that, say so in {HOST_VARIABLE}."
    )


def _memory_shortfall(recipe: Recipe, job: Job, need: Footprint) -> str | None:
    usable = usable_memory(pick_device(job.device))
    if need.peak <= usable or job.device_map is not None:
        return None
    if need.streamed:
        way_out = "That is with streaming. Lower --seq-len or --batch-size, or narrow --targets"
    elif whole := _needs_whole_model(recipe):
        way_out = f"Streaming would need less, but {whole} needs the whole model in memory. Leave it out"
    else:
        way_out = "Pass --stream"
    return (
        f"memory: the job needs about {_itemised(need.memory)}, and {shown_size(usable)} is usable. "
        f"{way_out}. If there is more memory than that, say so in {MEMORY_VARIABLE}."
    )


def _disk_shortfall(need: Footprint, output: Path | None, written: int) -> str | None:
    uses = [("spilled tensors", cache_root(), need.scratch * count_here() + need.statistics * need.is_large)]
    if output is not None and writes_output():
        uses.append(("the checkpoint", output, written))
    taken: Counter[int] = Counter()
    for purpose, folder, size in uses:
        disk, free = disk_of(folder)
        taken[disk] += size
        if size and taken[disk] > free:
            return (
                f"disk: with {purpose}, the job needs about {shown_size(taken[disk])} on the disk of {folder}, and "
                f"{shown_size(free)} is free. Free some, or move -o or HEADSHEAR_CACHE to another disk."
            )
    return None


def output_bytes(model: Model, recipe: Recipe) -> int:
    """The most that the weight files will take."""
    whole, sizes = tensor_bytes(model), part_sizes(model)
    if recipe.quantize and recipe.format:
        return sum(min(whole, size) for size in recipe.quantize.rough_bytes(sum(sizes.values()), recipe.format.types))
    return whole - model.dtype.itemsize * max((edit.predict(model, sizes) or 0 for edit in recipe.edits), default=0)


def obstacle(model: Model, recipe: Recipe, job: Job, need: Footprint, saves: bool) -> str | None:
    """Why the job cannot run here, if it cannot."""
    require_streamable(recipe, job)
    memory = _memory_shortfall(recipe, job, need) or _host_shortfall(need)
    return memory or _disk_shortfall(need, job.output, output_bytes(model, recipe) * saves)


def admitted(job: Job, source: ModelSource, recipe: Recipe, saves: bool = False) -> Job:
    """The job with `stream` decided. `saves` tells whether it writes a checkpoint."""
    if isinstance(source, LiveModel):
        return job
    model = source.skeleton()
    need = expected_footprint(model, recipe, job)
    if reason := next(filter(None, gathered([obstacle(model, recipe, job, need, saves)])), None):
        raise InputError(reason)
    if need.streamed:
        log.info(
            "Streaming one layer at a time%s: about %s of memory, and %s of the cache's disk.",
            "" if job.stream else ", since the model would not fit in memory",
            shown_size(need.peak),
            shown_size(need.scratch + need.statistics),
        )
        for name in {task.task for task in recipe.evaluate if task.when_streamed == "slow"}:
            warn(
                f"The {name} task reads the whole streamed model again for every batch and new token, unless a GPU "
                "has room for its weights. That is slow."
            )
    return replace(job, stream=need.streamed)


def admitted_to_measure(job: Job, sources: Sequence[ModelSource], compute: Compute, tasks: Sequence[Task] = ()) -> Job:
    """As `admitted`, for a command that edits nothing and loads one model at a time."""
    if not all(source.streams for source in sources):
        job = replace(job, stream=bool(job.stream))
    largest = max(sources, key=lambda source: (not isinstance(source, LiveModel), tensor_bytes(source.skeleton())))
    return admitted(job, largest, Recipe(version=RECIPE_VERSION, dtype=compute.dtype, edits=[], evaluate=list(tasks)))
