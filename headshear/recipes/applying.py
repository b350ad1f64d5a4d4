"""Applying a recipe to a live model: its edits, recovery, and then quantising."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from headshear.calibration.calibrator import Calibrator
from headshear.checkpoints.origin import origin_of
from headshear.checkpoints.side_files import copy_licences
from headshear.checkpoints.writing import write_checkpoint
from headshear.compress.quantize.pruning import Pruning
from headshear.compress.quantize.result import QuantizedModel, labels_of
from headshear.compress.quantize.stage import Quantizing, require_finite_weights
from headshear.compress.recovery.distillation import recovery_plan
from headshear.compress.recovery.teacher import Teacher
from headshear.editors.base import Stage
from headshear.editors.quantize import Quantize
from headshear.formats.base import Format
from headshear.models import Model, Plan, Sizes, Tokenizer, outlined, require_supported
from headshear.models.changes.installing import install, require_resident, snapshot
from headshear.recipes.schema import Recipe
from headshear.system import begin
from headshear.system.disk_cache.entries import tensor_digest
from headshear.system.errors import InputError, RunError, Warnings, keeping_warnings
from headshear.system.processes import agreed


@dataclass(frozen=True)
class History:
    """What has been done to a model since it was loaded. It travels as the model's `headshear_history`."""

    sizes: Sizes
    # One resolved recipe for each time that edits were applied.
    recipes: list[Recipe] = field(default_factory=list)
    findings: list[dict[str, Any]] = field(default_factory=list)
    # One for each file, the smallest first.
    quantized: tuple[QuantizedModel, ...] = ()
    # The digest of each parameter, if the model itself was given the quantised values.
    expanded: dict[str, str] = field(default_factory=dict)
    # What was read of the latest calibration text.
    read: dict[str, Any] | None = None
    warnings: Warnings = field(default_factory=dict)


def step_title(step: str) -> str:
    titles = {
        "low_rank": "Removing parameters",
        "window": "Choosing windows",
        "quantize": "Quantising",
        "recover": "Recovering",
    }
    return titles.get(step, f"Applying {step}")


def history_of(model: Model) -> History:
    return getattr(model, "headshear_history", None) or History(Sizes.of(model))


def check_edit(model: Model, edit: Stage, index: int) -> None:
    try:
        edit.check(model)
    except InputError as error:
        raise error.at(f"edits[{index}]", edit.type) from None


def check_recipe(model: Model, recipe: Recipe) -> None:
    """Refuse what can be known to fail from the model's shapes alone."""
    for index, edit in enumerate(recipe.stages):
        check_edit(model, edit, index)
    if recipe.recover is not None and not recipe.edits:
        raise InputError(
            "it runs after the other edits and before quantize, and there are no edits to recover from. "
            "Add one, or drop the section.",
            "recover",
        )
    recipe.calibration.check()


def check_format(model: Model, recipe: Recipe, tokenizer: Tokenizer | None) -> None:
    """Refuse, from shapes alone, a model, an edit or a size that the recipe's format cannot hold."""
    if recipe.format is None or recipe.quantize is None:
        return
    recipe.format.check(model, tokenizer, bool(recipe.edits or recipe.quantize.narrow))
    for index, edit in enumerate(recipe.edits):
        try:
            recipe.format.check(model := outlined(model, edit.outline(model)), None)
        except InputError as error:
            raise InputError(str(error)).at(f"edits[{index}]", edit.type) from None
    recipe.quantize.require_types(recipe.format.format, recipe.format.types)
    # After an edit, the least size is known only once the weights are, which is still before any calibration for it.
    if not recipe.edits and tokenizer is not None and recipe.format.sizes_skeletons(model, tokenizer):
        recipe.quantize.file_limits(model, recipe.quantize.storage(model, recipe.format.container(model, tokenizer)))


def _plans(model: Model, recipe: Recipe, calibrator: Calibrator) -> Iterator[tuple[str, Plan]]:
    """Each step's name and plan. A plan must be installed before the next is asked for."""
    teacher = None if recipe.recover is None else Teacher(model, calibrator)
    for index, edit in enumerate(recipe.edits):
        # Again, since earlier edits have changed the shapes.
        check_edit(model, edit, index)
        begin(step_title(edit.type))
        yield edit.type, edit.plan(model, calibrator)
    if teacher is not None and recipe.recover:
        begin(step_title("recover"))
        yield "recover", recovery_plan(model, teacher, recipe.recover, calibrator.compute)


def _require_agreed(decision: Any) -> None:
    if not agreed(decision):
        raise RunError("The processes came to different plans, as unlike hardware may. Use one kind of it.")


def _quantized(model: Model, options: Quantize, output: Format, calibrator: Calibrator) -> list[QuantizedModel]:
    """Any pruning is installed first."""
    begin(step_title(options.type))
    require_finite_weights(model)
    storage, pruning = options.storage(model, output.container(model, calibrator.tokenizer)), Plan()
    limits = options.file_limits(model, storage)
    sequences = calibrator.widened(model, calibrator.windows(model), by_default=True)
    if options.narrow and (pruning := Pruning(model, storage).plan(sequences, limits[0], calibrator.memo)).settings:
        install(model, pruning)
        storage = options.storage(model, output.container(model, calibrator.tokenizer))
    found = options.quantized(Quantizing(model, sequences, storage, options.prefer, options.finish), limits, calibrator)
    found[0].findings.update({"reshaped": {"mlp": len(pruning.settings)}} if pruning.settings else {})
    _require_agreed((pruning.settings, [quantized.findings["types"] for quantized in found]))
    return found


def _digests(model: Model, names: Iterable[str]) -> dict[str, str]:
    return {name: tensor_digest([(name, model.get_parameter(name))]) for name in names}


def apply_recipe(model: Any, recipe: Recipe, calibrator: Calibrator, expand: bool = True) -> Callable[[], None]:
    """Edit the model, wholly or not at all. Returns the function that undoes it.

    Without `expand` the quantised values are only kept for `write_model`, and the model computes as before them.
    """
    require_supported(model)
    require_resident(model)
    check_recipe(model, recipe)
    if recipe.quantize and expand:
        recipe.quantize.require_one_file()
    undo, history, findings, quantized, expanded = snapshot(model), history_of(model), [], [], {}
    if history.quantized:
        raise InputError("The model has been quantised, and an edit would undo its rounding. Quantise last.")
    try:
        with keeping_warnings() as warnings:
            if recipe.format:
                recipe.format.check_weights(model)
            for name, plan in _plans(model, recipe, calibrator):
                _require_agreed(plan.settings)
                install(model, plan)
                findings.append({"type": name, **plan.findings})
            if recipe.quantize and recipe.format:
                quantized = _quantized(model, recipe.quantize, recipe.format, calibrator)
                findings.append({"type": recipe.quantize.type, **quantized[-1].findings})
            if quantized and expand:
                install(model, plan := quantized[0].expanded())
                expanded = _digests(model, plan.parameters)
    except BaseException:
        undo()
        raise
    resolved = recipe.model_copy(update={"calibration": calibrator.resolved or recipe.calibration, "sweep": None})
    model.headshear_history = History(
        history.sizes,
        [*history.recipes, resolved],
        [*history.findings, *findings],
        tuple(quantized),
        expanded,
        calibrator.read or history.read,
        history.warnings | warnings,
    )
    return undo


def write_model(model: Model, tokenizer: Tokenizer, folder: Path) -> list[Path]:
    """As a checkpoint, or in the format that it was quantised for. Returns the file or folder of each size."""
    history = history_of(model)
    if not history.quantized or (output := history.recipes[-1].format) is None:
        write_checkpoint(model, tokenizer, folder)
        return [folder]
    for name, _ in _digests(model, history.expanded).items() - history.expanded.items():
        raise InputError(f"{name} has changed since it was rounded. Quantise last, and do not cast the model after.")
    copy_licences(origin_of(model), folder)
    places = []
    for quantized, label in zip(history.quantized, labels_of(history.quantized), strict=True):
        # A checkpoint fills its folder, so each of several gets one of its own.
        own = folder / label if output.is_checkpoint and history.quantized[1:] else folder
        own.mkdir(exist_ok=True)
        files = output.write(replace(quantized, label=label), tokenizer, own)
        if (written := sum(path.stat().st_size for path in files)) != quantized.file_bytes:
            raise InputError(
                f"The weights take {written:,} bytes, and were planned to take {quantized.file_bytes:,}. "
                "Save with the tokenizer and config as they were, or change those first and then quantise."
            )
        places.append(own if output.is_checkpoint else files[0])
    return places
