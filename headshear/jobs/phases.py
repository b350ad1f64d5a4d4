"""The phases that a job goes through, with the work that its steps state."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from headshear.evaluate.task import Task
from headshear.execution.workload import Workload
from headshear.jobs.ablation import Variant
from headshear.jobs.resources.footprint import needs_of
from headshear.recipes.applying import step_title
from headshear.recipes.schema import Recipe
from headshear.system.processes import count
from headshear.system.timeline import Phase, Timeline

LOADING, SAVING, RELOADING = "Loading the model", "Saving", "Reloading the saved files"
ORIGINAL, EDITED = "Measuring the original", "Measuring the edited model"
BASELINE, MEASURING = "Measuring the baseline", "Measuring the model"
PEERS = "Measuring llama.cpp's own files"


def measuring(title: str, tasks: Sequence[Task], load: Workload, expanded: bool = False) -> Phase:
    """A quantised model is `expanded` to float32. The steps are the tasks' places in their list."""
    stated = [task.work(load) for task in tasks]
    known = {place: work for place, work in enumerate(stated) if work}
    return Phase(title, {place: w.in_float32() if expanded else w for place, w in known.items()}, all(stated))


def timeline_of(phases: Sequence[Phase], load: Workload) -> Timeline:
    return Timeline(phases, lambda: load.speed() * (1 / count()))


def _ablating(variant: Variant, load: Workload) -> Phase:
    needs = [needs for _, needs in needs_of(load, variant.recipe)]
    scoring = measuring(variant.title, variant.recipe.evaluate, load)
    editing = {step: work for own in needs for step, work in own.work.items()}
    return Phase(variant.title, editing | scoring.work, scoring.is_bounded and all(own.is_bounded for own in needs))


def run_timeline(
    recipe: Recipe, load: Workload, variants: Collection[Variant] = (), compares: bool = False
) -> Timeline:
    steps = [Phase(step_title(name), needs.work, needs.is_bounded) for name, needs in needs_of(load, recipe)]
    loading, saving, reloading = (Phase(title, {None: load.reading()}) for title in (LOADING, SAVING, RELOADING))
    original = [measuring(ORIGINAL, recipe.evaluate, load)] * bool(recipe.evaluate)
    edited = [measuring(EDITED, recipe.evaluate, load, bool(recipe.quantize) and not load.streamed)] * len(original)
    ablation = [_ablating(variant, load) for variant in variants]
    files = recipe.quantize.files if recipe.quantize else 1
    edited = [replace(phase, work={step: work * files for step, work in phase.work.items()}) for phase in edited]
    peers = [Phase(PEERS, {}, False)] * compares
    return timeline_of([loading, *steps, saving, *original, *ablation, *peers, reloading, *edited], load)
