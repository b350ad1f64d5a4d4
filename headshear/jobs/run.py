"""Running a recipe: edit, save, reload from the files, and compare with the original."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from headshear.calibration.calibrator import Calibrator, Memo
from headshear.data.given import GivenText
from headshear.data.sources import NAMES
from headshear.data.windows import overlap
from headshear.evaluate.evaluation import Evaluation, evaluate
from headshear.jobs import phases
from headshear.jobs.ablation import Outcome, Places, Variant, ablation_record, measure_variants, variants_of
from headshear.jobs.forecast import forecast
from headshear.jobs.job import Job
from headshear.jobs.model_folder import Written, write_records, write_sizes
from headshear.jobs.models import ModelSource, find_model
from headshear.jobs.peers import measure_peers, require_comparable
from headshear.jobs.preflight import (
    preflight_warnings,
    suited_to_model,
    tokenizer_at_hand,
    warn_of_deep_cuts,
    warn_of_short_texts,
)
from headshear.jobs.reloading import Reloading
from headshear.jobs.resources.admission import admitted, workload
from headshear.models import Model
from headshear.recipes.applying import apply_recipe, check_format, check_recipe, history_of
from headshear.recipes.schema import Recipe, path_entries
from headshear.reports.result import Result
from headshear.system import InputError, warn
from headshear.system.files.outputs import Output
from headshear.system.files.ownership import Kind
from headshear.system.processes import writes_output
from headshear.system.progress import begin, in_phases, log

# Boilerplate repeats in any two texts, so a smaller share is not worth a warning.
_NOTABLE_OVERLAP = 0.01
_STOPPED = "The run stopped early, so nothing was measured."


def check_output_format(recipe: Recipe, source: ModelSource, job: Job) -> None:
    if recipe.quantize is not None:
        check_format(source.skeleton(), recipe, tokenizer_at_hand(source, job))


def prepare(recipe: Recipe, job: Job, kind: Kind = "model") -> ModelSource:
    """The recipe's model, once everything that needs no weights has been checked."""
    if recipe.model is None and job.live is None:
        raise InputError("the recipe names none. Add one, or pass --model.", "model")
    text = recipe.calibration.text
    is_found = isinstance(text, GivenText) or text in NAMES or "/" in text or os.path.exists(text)
    if recipe.calibration.sha256 and not is_found:
        raise InputError(
            f"the recipe was made with a local text named {text!r}, and records no path. "
            "Give it as an override: calibration.text=PATH.",
            "calibration.text",
        )
    job.check(kind, *(owner[key] for owner, key in path_entries(recipe.model_dump()) if isinstance(owner[key], str)))
    source = job.live or find_model(recipe.model, revision=recipe.revision, ignored=job.ignored)
    source.require_editable()
    job.check(kind, *source.paths)
    check_recipe(source.skeleton(), recipe)
    check_output_format(recipe, source, job)
    source.check_tasks(recipe.evaluate, job)
    return source


def _checked_variants(recipe: Recipe, source: ModelSource, job: Job) -> dict[Places, Variant]:
    variants = variants_of(recipe)
    if recipe.quantize:
        recipe.quantize.require_one_file()
    for variant in variants.values():
        try:
            check_output_format(variant.recipe, source, job)
        except InputError as error:
            raise InputError(f"{variant.title} cannot be done ({error}) Drop it, or ask for less.", "ablate") from None
    if variants and (whole := [task.task for task in recipe.evaluate if getattr(task, "limit", 0) is None]):
        log.info("The ablation runs all of %s on %d models. A limit shortens that.", whole[0], len(variants) + 2)
    return variants


def warn_of_overlap(evaluation: Evaluation, calibration: list[Tensor]) -> None:
    for measurement in evaluation.measurements:
        if measurement.windows is None:
            continue
        share = max((overlap(measurement.windows, windows) for windows in calibration), default=0.0)
        if share > _NOTABLE_OVERLAP:
            name = measurement.scores[0].name if measurement.scores else "a task"
            fault = "overlaps the calibration text, so that score flatters the edit."
            warn(
                f"{share:.0%} of the text behind {name} {fault} Evaluate on other text.",
                public=f"{share:.0%} of the text behind one score {fault}",
            )


def warn_of_earlier_edits(model: Model) -> None:
    if history_of(model).recipes:
        warn("The model had already been edited in memory. Sizes count those edits, but scores do not.", public=True)


@contextmanager
def _kept_if_stopped(output: Output, folder: Path, command: str, sizes: list[Written]) -> Iterator[None]:
    """The model is whole by now, so whatever stops the run, it stays."""
    try:
        yield
    except BaseException:
        if writes_output():
            with suppress(Exception):
                write_records(folder, command, sizes, {_STOPPED: _STOPPED})
            warn(f"The model was finished, but not its scores and report. It is kept in {output.set_aside(folder)}.")
        raise


def _edit_save_and_score(
    recipe: Recipe,
    source: ModelSource,
    job: Job,
    command: str,
    output: Output,
    folder: Path,
    variants: dict[Places, Variant] | None,
    compare: bool,
) -> Result:
    compute = recipe.compute(job.batch_size)
    begin(phases.LOADING)
    subject = source.load(job, compute, folder / "baseline")
    warn_of_earlier_edits(subject.model)
    calibrator = Calibrator(recipe.calibration, subject.tokenizer, compute)
    undo = apply_recipe(subject.model, recipe, calibrator, expand=False)
    calibration, memo = calibrator.read_so_far(), calibrator.memo if variants else Memo()
    calibrator.memo = Memo()
    begin(phases.SAVING)
    try:
        sizes = write_sizes(subject.model, subject.tokenizer, folder) if writes_output() else []
        made = [(own.container, own.file_bytes) for own in history_of(subject.model).quantized]
        with _kept_if_stopped(output, folder, command, sizes):
            reloading = Reloading(subject, sizes, recipe, job)
    finally:
        undo()
    with _kept_if_stopped(output, folder, command, sizes):
        begin(phases.ORIGINAL)
        baseline, more = evaluate(recipe.evaluate, subject), dict[str, Any]()
        outcomes = None if variants is None else measure_variants(variants, subject, baseline, memo)
        if compare:
            begin(phases.PEERS)
            more["peers"] = measure_peers(subject, recipe, made, calibrator, baseline, job)
        # Frees the original before its edited copy is loaded.
        del subject, undo, memo, made
        gc.collect()
        evaluations: list[Evaluation] = []
        for subject in reloading.subjects(folder):
            if not evaluations:
                begin(phases.EDITED)
            evaluations.append(evaluate(recipe.evaluate, subject, baseline))
            del subject
        if not writes_output():
            return Result.nothing(command)
        for size, evaluation in zip(sizes, evaluations, strict=True):
            size.evaluation = evaluation
        warn_of_overlap(evaluations[0], calibration)
        if outcomes is not None:
            more["ablation"] = ablation_record(recipe, outcomes, Outcome(sizes[0].record["savings"], evaluations[0]))
        return write_records(folder, command, sizes, **more)


def run_recipe(
    recipe: Recipe, job: Job, command: str = "run", may_chat: bool = False, ablate: bool = False, compare: bool = False
) -> Result:
    source = prepare(recipe, job)
    if compare:
        require_comparable(recipe)
    recipe = suited_to_model(recipe, source, job, may_chat)
    warn_of_deep_cuts(recipe, source.skeleton())
    warn_of_short_texts(recipe, source.skeleton())
    variants = _checked_variants(recipe, source, job) if ablate else None
    ablated = (variants or {}).values()
    if recipe.sweep:
        log.info("The recipe's sweep section is for `headshear sweep`, and is passed over.")
    if job.dry_run:
        preflight_warnings(recipe, source, job)
        return replace(forecast(recipe, source, job, ablated), command=command)
    output, job = job.destination("model"), admitted(job, source, recipe, saves=True)
    timeline = phases.run_timeline(recipe, workload(source.skeleton(), recipe, job, bool(job.stream)), ablated, compare)
    with output.staged() as folder, in_phases(timeline):
        return _edit_save_and_score(recipe, source, job, command, output, folder, variants, compare)
