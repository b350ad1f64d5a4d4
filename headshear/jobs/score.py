"""Evaluating a model, alone or against a baseline."""

import gc
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from headshear.evaluate.evaluation import Evaluation, evaluate
from headshear.evaluate.task import Task
from headshear.execution.workload import Workload
from headshear.formats.type_maps import type_blocks
from headshear.jobs import phases
from headshear.jobs.job import Job
from headshear.jobs.models import ModelSource, QuantizedCheckpoint
from headshear.jobs.resources.admission import admitted_to_measure
from headshear.jobs.savings import savings_record
from headshear.models import layer_settings
from headshear.reports.blocks import Report, Section
from headshear.reports.plan_charts import layer_charts, window_blocks
from headshear.reports.result import Result
from headshear.reports.summaries import savings_table, score_blocks, score_highlights
from headshear.reports.verdict import verdict_blocks, verdict_of
from headshear.system import Compute
from headshear.system.devices import pick_device
from headshear.system.progress import begin, in_phases

# Completes a result that so far names only the models. It may add files to the output folder.
Presenter = Callable[[Result, Evaluation, ModelSource, Path | None], Result]


def _with_scores(result: Result, evaluation: Evaluation, source: ModelSource, _: Path | None) -> Result:
    values, report = result.values | evaluation.results(), result.report
    if types := source.types():
        values |= {"types": types, "file_bytes": source.sizes().bytes}
    sections = [
        *report.sections,
        Section("Scores", score_blocks(values["scores"])),
        *evaluation.sections(),
        Section("Types", type_blocks(values["types"]) if "types" in values else []),
        Section("Windows", window_blocks(layer_settings(source.skeleton()), [])),
        Section("Plan", layer_charts(layer_settings(source.skeleton()))),
    ]
    values |= {"verdict": verdict_of(values)} if "savings" in values else {}
    verdict = verdict_blocks(values["verdict"]) if "verdict" in values else []
    highlights = score_highlights(values["scores"])
    return Result(result.command, values, Report(report.title, report.subtitle, sections, highlights, verdict))


def score_model(
    source: ModelSource,
    tasks: Sequence[Task],
    job: Job,
    compute: Compute,
    baseline: ModelSource | None = None,
    command: str = "eval",
    present: Presenter = _with_scores,
) -> Result:
    """Run `tasks` on a model, after its baseline if there is one. Only one of the two is loaded at a time."""
    if baseline is not None:
        source, baseline = source.paired_with(baseline, job), baseline.paired_with(source, job)
    sources = [source, *([baseline] if baseline else [])]
    texts = [path for task in tasks for option in task.path_options if isinstance(path := getattr(task, option), str)]
    job.check("results", *(path for either in sources for path in either.paths), *texts)
    source.check_tasks(tasks, job)
    if isinstance(baseline, QuantizedCheckpoint):
        baseline.check_tasks(tasks, job)
    values: dict[str, Any] = {"model": source.record, "seed": compute.seed}
    sections, title = [], source.name
    if baseline is not None:
        pair = [(either.skeleton(), None if job.dry_run else either.tokenizer(job)) for either in sources]
        for task in tasks:
            task.check_pair(*pair)
        savings = savings_record(baseline.sizes(), source.sizes())
        values |= {"baseline": baseline.record, "savings": savings}
        sections.append(Section("Size", [savings_table(savings)]))
        title += f" against {baseline.name}"
    report = Report(title, f"Tasks: {', '.join(task.task for task in tasks)}.", sections)
    if job.dry_run:
        return Result.dry_run(command, values, report)

    job = admitted_to_measure(job, sources, compute, tasks)
    titles = [phases.BASELINE] * (baseline is not None) + [phases.MEASURING]
    load = Workload(source.skeleton(), compute, pick_device(job.device), bool(job.stream))
    timeline = phases.timeline_of([phases.measuring(title, tasks, load) for title in titles], load)
    with job.optional_output() as folder, in_phases(timeline):
        earlier = None
        if baseline is not None:
            begin(phases.BASELINE)
            earlier = evaluate(tasks, baseline.load(job, compute, folder and folder / "baseline"))
            gc.collect()
        begin(phases.MEASURING)
        evaluation = evaluate(tasks, source.load(job, compute, folder), earlier)
        return present(Result(command, values, report), evaluation, source, folder).write(folder)
