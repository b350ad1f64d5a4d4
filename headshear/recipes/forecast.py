"""What a recipe will save and how much memory it will take, from the model's config alone."""

from typing import Any

import torch

from headshear.core.anatomy import Model, layers_of, part_sizes
from headshear.core.decoding import cache_bytes_per_token
from headshear.core.devices import pick_device, pick_dtype
from headshear.core.runtime.families import family_of
from headshear.core.text.windows import window_length
from headshear.evaluate.reports.blocks import Cell, Report, Section, Table, Text
from headshear.recipes.job import Checkpoint, Job
from headshear.recipes.outcome import Outcome, model_record
from headshear.recipes.savings import size_change
from headshear.recipes.schema import Recipe

# Python with torch and transformers imported, and a chunk of logits.
_BASE_BYTES = 600 * 2**20


def _removed(model: Model, recipe: Recipe) -> int | None:
    sizes = part_sizes(model)
    total = sum(sizes.values())
    for edit in recipe.edits:
        removed = edit._predict(model, sizes)
        if removed is None:
            return None
        targets = sum(sizes[part] for part in edit._targets())
        sizes |= {part: round(sizes[part] * (1 - removed / targets)) for part in edit._targets()}
    return total - sum(sizes.values())


def _memory(model: Model, recipe: Recipe, dtype: torch.dtype, parameters: int) -> dict[str, int]:
    config, stored = model.config, model.dtype
    targets = {part for edit in recipe.edits for part in edit._targets()}
    if family_of(config).mlp_output is None:
        targets.discard("mlp")
    shapes = [layer.weight(part).shape for layer in layers_of(model) for part in targets]
    tokens = window_length(recipe.calibration.seq_len, config)
    # Saved for the backward pass, per token and layer: about ten hidden states, three MLP rows and the attention rows.
    mlp = config.intermediate_size * getattr(config, "num_experts_per_tok", 1)
    saved = dtype.itemsize * (10 * config.hidden_size + 3 * mlp + config.num_attention_heads * tokens // 2)
    return {
        "libraries": _BASE_BYTES,
        "weights": parameters * (stored.itemsize + (dtype.itemsize if dtype != stored else 0)),
        "statistics": sum(4 * (rows**2 + columns**2) for rows, columns in shapes),
        "activations": saved * tokens * (config.num_hidden_layers if shapes else 1),
    }


def forecast(recipe: Recipe, checkpoint: Checkpoint, job: Job) -> Outcome:
    model = checkpoint.skeleton()
    sizes, removed = part_sizes(model), _removed(model, recipe)
    total, targets = sum(sizes.values()), sum(sizes[part] for part in {p for e in recipe.edits for p in e._targets()})
    memory = _memory(model, recipe, pick_dtype(model, recipe.compute(), pick_device(job.device)), total)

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
    memory_rows = [[name, f"{size / 1e9:.1f}"] for name, size in (memory | {"total": sum(memory.values())}).items()]
    blocks: list[Table | Text] = [
        Table("Predicted size", ["", "Before", "After", "Removed"], rows, note),
        Table("Estimated peak memory", ["", "GB"], memory_rows, "The statistics also take that much in the cache."),
        Text("Dry run: no weights were loaded and nothing was written."),
    ]
    values = {
        "dry_run": True,
        "model": model_record(checkpoint.origin),
        "savings": savings,
        "memory_bytes": memory,
        "kv_cache_bytes_per_token": cache_bytes_per_token(model.config, model.dtype),
        "recipe": recipe.portable(),
    }
    return Outcome("run", values, Report(checkpoint.origin.name, "Dry run", [Section("Forecast", blocks)]))
