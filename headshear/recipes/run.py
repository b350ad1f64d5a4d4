"""Running a recipe: edit, save, reload from the files, and compare with the original."""

import gc
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from headshear.compress.calibration import Calibrator
from headshear.core.checkpoints import write_checkpoint
from headshear.core.errors import InputError, warn
from headshear.core.folders import staged
from headshear.core.plans import snapshot
from headshear.core.processes import writes_output
from headshear.core.progress import log
from headshear.core.text.sources import NAMES
from headshear.core.text.windows import overlap
from headshear.evaluate.evaluation import Evaluation, evaluate
from headshear.evaluate.task import Subject
from headshear.recipes.editing import apply_recipe, check_recipe
from headshear.recipes.fitting import fitted
from headshear.recipes.forecast import forecast
from headshear.recipes.job import Checkpoint, Job
from headshear.recipes.model_folder import edit_record, write_records
from headshear.recipes.outcome import Outcome
from headshear.recipes.schema import Recipe, path_entries

# Boilerplate repeats in any two texts, so a smaller share is not worth a warning.
_NOTABLE_OVERLAP = 0.01


def prepare(recipe: Recipe, job: Job) -> Checkpoint:
    """The recipe's model, once everything that needs no weights has been checked."""
    if recipe.model is None:
        raise InputError("model: the recipe names none. Add one, or pass --model.")
    text = recipe.calibration.text
    if recipe.calibration.sha256 and text not in NAMES and "/" not in text and not os.path.exists(text):
        raise InputError(
            f"calibration.text: the recipe was made with a local text named {text!r}, and records no path. "
            "Give it as an override: calibration.text=PATH."
        )
    job.check(*(owner[key] for owner, key in path_entries(recipe.model_dump()) if isinstance(owner[key], str)))
    checkpoint = Checkpoint.find(recipe.model, recipe.revision)
    check_recipe(checkpoint.skeleton(), recipe)
    checkpoint.check_tasks(recipe.evaluate, job)
    return checkpoint


def overlap_warnings(evaluation: Evaluation, calibration: list[Tensor]) -> list[str]:
    """Warn of each evaluation text that the calibration text repeats, and return the messages."""
    messages = []
    for measurement in evaluation.measurements:
        if measurement.windows is None:
            continue
        share = max((overlap(measurement.windows, windows) for windows in calibration), default=0.0)
        if share > _NOTABLE_OVERLAP:
            messages.append(
                f"{share:.0%} of the text behind {measurement.scores[0].name} overlaps the calibration text, "
                "so that score flatters the edit. Evaluate on other text."
            )
            warn(messages[-1])
    return messages


@dataclass(frozen=True)
class _Edited:
    """What is left of the edit once the original has been freed."""

    record: dict[str, Any]
    baseline: Evaluation
    calibration: list[Tensor]
    # For a process that writes no checkpoint, and may not even see it: the edited model that it holds.
    subject: Subject | None


def _edit_and_write(recipe: Recipe, checkpoint: Checkpoint, job: Job, folder: Path) -> _Edited:
    original = checkpoint.load(job, recipe.compute(job.batch_size), folder / "baseline")
    calibrator = Calibrator(recipe.calibration, original.tokenizer, original.compute)
    undo = apply_recipe(original.model, recipe, calibrator)
    calibration, record = calibrator.read_so_far(), {}
    del calibrator
    if writes_output():
        write_checkpoint(original.model, original.tokenizer, folder)
        record = edit_record(original.model, folder)
    redo = None if writes_output() else snapshot(original.model)
    undo()
    if recipe.evaluate:
        log.info("Measuring the original.")
    baseline = evaluate(recipe.evaluate, original)
    if redo is None:
        return _Edited(record, baseline, calibration, None)
    redo()
    return _Edited(record, baseline, calibration, replace(original, output=folder, checkpoint=None))


def run_recipe(recipe: Recipe, job: Job, command: str = "run") -> Outcome:
    checkpoint = prepare(recipe, job)
    if recipe.sweep:
        log.info("The recipe's sweep section is for `headshear sweep`, and is passed over.")
    if job.dry_run:
        return replace(forecast(recipe, checkpoint, job), command=command)
    if job.output is None:
        raise InputError("output: no folder was given. Add -o DIR, or --dry-run to see only a forecast.")
    output, job = job.output, fitted(job, checkpoint, recipe, saves=True)
    with staged(output) as folder:
        edited = _edit_and_write(recipe, checkpoint, job, folder)
        # Frees the original before its edited copy is loaded.
        gc.collect()
        log.info("Reloading the saved checkpoint.")
        reloaded = edited.subject or Checkpoint.find(str(folder)).load(job, recipe.compute(job.batch_size), folder)
        evaluation = evaluate(recipe.evaluate, reloaded, edited.baseline)
        if not writes_output():
            return Outcome.nothing(command)
        warnings = overlap_warnings(evaluation, edited.calibration)
        return write_records(folder, command, edited.record, evaluation, warnings)
