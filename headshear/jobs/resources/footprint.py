"""The memory and disk that a whole job will take, from the needs that its steps state."""

from dataclasses import dataclass

from headshear.checkpoints.streaming import SHARD_BYTES
from headshear.checkpoints.writing import MAX_SHARD_BYTES
from headshear.execution.workload import Needs, Workload
from headshear.models import Model, tensor_bytes
from headshear.recipes.schema import Recipe
from headshear.system.capacity import usable_memory
from headshear.system.devices import is_accelerator, pick_device, shares_host_memory, solver_device

# Python with torch and transformers imported.
_LIBRARIES = 600 * 2**20
_SCORED_ROWS = 1024


@dataclass(frozen=True)
class Footprint:
    """Bytes by purpose. `host` is empty unless `memory` is an accelerator's own."""

    streamed: bool
    is_large: bool
    memory: dict[str, int]
    host: dict[str, int]
    # On the cache's disk: what goes with the job, and what stays. A large model's job cannot do without either.
    scratch: int
    statistics: int

    @property
    def peak(self) -> int:
        return sum(self.memory.values())


def needs_of(load: Workload, recipe: Recipe) -> list[tuple[str, Needs]]:
    """Each step that changes the model, by name, in order."""
    steps = [(stage.type, stage.needs(load, recipe.calibration)) for stage in recipe.stages]
    if recipe.recover:
        parts = sorted({part for edit in recipe.edits for part in edit.parts()})
        removed = sum(edit.predict(load.model, load.parts) or 0 for edit in recipe.edits)
        steps.insert(len(recipe.edits), ("recover", recipe.recover.needs(load, recipe.calibration, parts, removed)))
    return steps


def expands_in_memory(model: Model, device: str) -> bool:
    """Whether there is room to hold a quantised form of the model in float32. If not, it is streamed."""
    return 4 * model.num_parameters() <= usable_memory(pick_device(device)) / 2


def _streams_back(load: Workload, recipe: Recipe) -> bool:
    return bool(recipe.format and recipe.format.streams) and (
        load.streamed or not expands_in_memory(load.model, str(load.device))
    )


def _scoring(load: Workload, recipe: Recipe) -> int:
    """The original's LM head stays beside the edited model, which is read back expanded if it is quantised."""
    head = load.table * load.dtype.itemsize * bool(recipe.stages) * (not (load.streamed and load.on_host))
    expanded = max(0, 4 * load.total - load.weights()) * bool(
        recipe.quantize and not (load.streamed or _streams_back(load, recipe))
    )
    length = recipe.calibration.seq_len or min(_SCORED_ROWS, load.size.context)
    passing = max(load.saved(load.batch_tokens(length, 16), length) * 2 // 3, 3 * load.logits(_SCORED_ROWS))
    generates = any(task.when_streamed == "slow" for task in recipe.evaluate)
    return head + expanded + passing + (load.whole_cast() if generates else load.one_layer())


def footprint(load: Workload, recipe: Recipe) -> Footprint:
    needs, whole = [Needs(), *(needs for _, needs in needs_of(load, recipe))], tensor_bytes(load.model)
    solving, solves_here = max(one.solving for one in needs), load.on_host or is_accelerator(solver_device(load.device))
    spaces = [("scoring", _scoring(load, recipe) * bool(recipe.evaluate)), ("solving", solving * solves_here)]
    purpose, working = max([*spaces, *(pair for one in needs for pair in one.memory.items())], key=lambda pair: pair[1])
    shard = min(whole, MAX_SHARD_BYTES * (not load.on_host))
    if load.streamed:
        shard = max(min(SHARD_BYTES, whole), load.model.dtype.itemsize * max(load.table, load.layer))
    passing, waiting = max(shard * bool(recipe.stages), *(one.on_host for one in needs)), sum(o.waiting for o in needs)
    read_back = 4 * load.total * _streams_back(load, recipe)
    disk = max(waiting * load.is_large, read_back, *(one.scratch for one in needs)), sum(one.cached for one in needs)
    host = {"libraries": _LIBRARIES, "Hessians and plans": waiting * (not load.is_large)}
    memory = {"weights": load.weights(), f"working space, for {purpose}": max(working, passing * load.on_host)}
    if load.on_host:
        return Footprint(load.streamed, load.is_large, host | memory, {}, *disk)
    host["working space"] = max(passing, solving * (not solves_here))
    host |= {"what the GPU holds in it": sum(memory.values())} if shares_host_memory(load.device) else {}
    return Footprint(load.streamed, load.is_large, memory, host, *disk)
