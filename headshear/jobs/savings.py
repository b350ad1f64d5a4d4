"""Sizes before and after, in the form that results.json holds them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from headshear.editors import Edit
from headshear.models import Model, Sizes
from headshear.recipes.applying import history_of


def size_change(before: int, after: int) -> dict[str, Any]:
    return {"before": before, "after": after, "share_removed": 1 - after / before if before else 0.0}


def savings_record(
    before: Sizes, after: Sizes, edits: Sequence[Edit] = (), runtime: str | None = None
) -> dict[str, Any]:
    """`targets` is None unless an edit removes parameters. The KV cache counts as that runtime holds it."""
    targets, sides = {part for edit in edits for part in edit.targeted()}, (before.parts, after.parts)
    context = max(filter(None, (edit.cache_context(before.context) for edit in edits)), default=before.context)
    caches = (side.cache_bytes(context, runtime) for side in (before, after))
    return {
        "parameters": size_change(*(sum(side.values()) for side in sides)),
        "targets": size_change(before.targeted(targets), after.targeted(targets)) if targets else None,
        "parts": {part: size_change(before.parts[part], after.parts[part]) for part in before.parts},
        "bytes": size_change(before.bytes, after.bytes),
        "cache_bytes": size_change(*caches) | {"context": context},
    }


def current_sizes(model: Model, size: int = -1) -> Sizes:
    """A quantised model's bytes are those of the files that it would be saved as, in that one of its sizes."""
    if not (history := history_of(model)).quantized:
        return Sizes.of(model)
    quantized = history.quantized[size]
    return replace(
        Sizes.of(model), bytes=quantized.file_bytes + (quantized.container.side_bytes if quantized.container else 0)
    )


def savings_of(model: Model, size: int = -1) -> dict[str, Any]:
    """What edits have saved in a live model since it was loaded."""
    history = history_of(model)
    edits = [edit for recipe in history.recipes for edit in recipe.edits]
    runtime = next((recipe.format.runtime for recipe in history.recipes if recipe.format), None)
    return savings_record(history.sizes, current_sizes(model, size), edits, runtime)
