"""What a recipe will save and how much memory, disk and time it will take, from the model's config alone."""

from collections.abc import Collection
from typing import Any

from headshear.admission.edits import obstacles
from headshear.jobs.ablation import Variant
from headshear.jobs.job import Job
from headshear.jobs.models import ModelSource
from headshear.jobs.phases import run_timeline
from headshear.jobs.resources.admission import expected_footprint, obstacle, output_bytes, workload
from headshear.jobs.savings import size_change
from headshear.models import Model, Sizes, dimensions
from headshear.models.costs import CACHE_DTYPE, kv_cache_bytes, part_sizes
from headshear.recipes.schema import Recipe
from headshear.reports.blocks import Cell, Report, Section, Table, Text
from headshear.reports.result import Result
from headshear.system import duration_text, shown_size


def _removed(model: Model, recipe: Recipe) -> int | None:
    sizes = part_sizes(model)
    total = sum(sizes.values())
    for edit in recipe.edits:
        removed = edit.predict(model, sizes)
        if removed is None:
            return None
        targets = sum(sizes[part] for part in edit.parts())
        sizes |= {part: round(sizes[part] * (1 - removed / targets)) for part in edit.parts()}
    return total - sum(sizes.values())


def _cache_saving(model: Model, recipe: Recipe) -> dict[str, Any] | None:
    """That of the last edit that shrinks it, for one row."""
    for edit in reversed(recipe.edits):
        if (after := edit.cache_bytes(model)) is not None:
            context = edit.cache_context(dimensions(model).context)
            return size_change(kv_cache_bytes(model, CACHE_DTYPE, context), after) | {"context": context}
    return None


def _sizes_table(title: str, sizes: dict[str, int]) -> Table:
    with_total = sizes | {"total": sum(sizes.values())}
    return Table(title, ["", "Size"], [[name, shown_size(size)] for name, size in with_total.items()])


def forecast(recipe: Recipe, source: ModelSource, job: Job, variants: Collection[Variant] = ()) -> Result:
    model = source.skeleton()
    sizes, removed = part_sizes(model), _removed(model, recipe)
    total, targets = sum(sizes.values()), Sizes.of(model).targeted({p for e in recipe.edits for p in e.targeted()})
    need = expected_footprint(model, recipe, job)
    refusal = obstacle(model, recipe, job, need, saves=True)
    disk = {"checkpoint": output_bytes(model, recipe), "cached statistics": need.statistics}
    disk["spilled tensors"] = need.scratch

    befores = {"targets": targets, "parameters": total, "bytes": total * model.dtype.itemsize}
    savings: dict[str, Any] = {}
    rows: list[list[Cell]] = []
    for (name, before), label in zip(
        befores.items(), ("Targeted parameters", "All parameters", "Tensor bytes"), strict=True
    ):
        if before and removed is None:
            savings[name] = {"before": before, "after": None, "share_removed": None}
            rows.append([label, before, None, None])
        elif before and removed is not None:
            savings[name] = size_change(before, before - removed * (model.dtype.itemsize if name == "bytes" else 1))
            rows.append([label, before, savings[name]["after"], f"{savings[name]['share_removed']:.2%}"])
    note = (
        "The saving depends on the calibration text."
        if removed is None
        else "Ranks move in steps, so a run may remove a little more."
    )
    if recipe.quantize is not None:
        budget, before = recipe.quantize, befores["bytes"]
        sizes_asked = budget.rough_bytes(befores["parameters"], recipe.format.types if recipe.format else ())
        after = min(max(sizes_asked), before)
        savings["bytes"], rows[-1] = size_change(before, after), ["Bytes", before, after, f"{1 - after / before:.2%}"]
        rows, note = (
            rows[-2 if removed else -1 :],
            "The file takes at most this." if str(budget.size)[0].isdigit() and after < before else "Roughly.",
        )
    rows[-1][1:3] = (size if size is None else shown_size(int(size)) for size in rows[-1][1:3])
    if cache := _cache_saving(model, recipe):
        savings["cache_bytes"] = cache
        sizes_shown = (shown_size(cache[side]) for side in ("before", "after"))
        rows.append([f"KV cache at {cache['context']:,} tokens", *sizes_shown, f"{cache['share_removed']:.2%}"])
    unsupported = obstacles(model)
    timeline = run_timeline(recipe, workload(model, recipe, job, need.streamed), variants)
    seconds, bound = sum(timeline.expected), "about" if timeline.is_bounded else "at least"
    edits: list[list[Cell]] = [[name, f"no: {reason}" if reason else "yes"] for name, reason in unsupported.items()]
    blocks: list[Table | Text] = [
        Table("Predicted size", ["", "Before", "After", "Removed"], rows, note),
        _sizes_table(f"Estimated peak memory, {'streamed' if need.streamed else 'resident'}", need.memory),
        *([_sizes_table("Estimated memory of the host", need.host)] if need.host else []),
        _sizes_table("Estimated disk", disk),
        Text(f"Estimated time: {bound} {duration_text(seconds)} on this machine, with nothing cached."),
        Table("Edits that this model supports", ["Edit", "Supported"], edits),
        *([Text(f"It would be refused here. {refusal}")] if refusal else []),
        Text("Dry run: no weights were loaded and nothing was written."),
    ]
    values = {
        "dry_run": True,
        "model": source.record,
        "savings": savings,
        "streamed": need.streamed,
        "memory_bytes": need.memory,
        "host_memory_bytes": need.host,
        "disk_bytes": disk,
        "seconds": seconds,
        "refusal": refusal,
        "kv_cache_bytes_per_token": kv_cache_bytes(model, model.dtype, 1) or None,
        "supported_edits": [name for name, reason in unsupported.items() if reason is None],
        "unsupported_edits": {name: reason for name, reason in unsupported.items() if reason},
        "recipe": recipe.portable(),
    }
    return Result("run", values, Report(source.name, "Dry run", [Section("Forecast", blocks)]))
