"""`--compare-llama-cpp`: llama.cpp's own files of a model near the sizes of ours, scored in the same way."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from headshear.calibration.calibrator import Calibrator
from headshear.compress.quantize.container import Container
from headshear.compress.quantize.result import QuantizedModel
from headshear.evaluate.evaluation import Evaluation, evaluate
from headshear.evaluate.task import Subject
from headshear.evaluate.tasks.perplexity import Perplexity
from headshear.formats.gguf import peers, programs
from headshear.formats.gguf.container import GgufContainer
from headshear.formats.gguf.format import Gguf
from headshear.jobs.job import Job
from headshear.jobs.model_folder import divergence_of
from headshear.jobs.models import DerivedCheckpoint
from headshear.jobs.reloading import read_back
from headshear.recipes.schema import Recipe
from headshear.reports.sizes import SAME_SIZE
from headshear.system import InputError
from headshear.system.disk_cache.folder import scratch_folder
from headshear.system.processes import alone, writes_output

_KEY = "compare_llama_cpp"


def require_comparable(recipe: Recipe) -> None:
    if not isinstance(recipe.format, Gguf):
        raise InputError("it compares GGUF files. Give a budget in bytes with that format, or leave it out.", _KEY)
    if not any(isinstance(task, Perplexity) for task in recipe.evaluate):
        raise InputError("it compares KL divergences on a text. Score perplexity too, or leave it out.", _KEY)
    programs.require(peers.PROGRAMS, "it", "leave it out", _KEY)


def nearest_tags(standard: dict[str, int], sizes: Iterable[int]) -> list[str]:
    """For each size the file that matches it, or else the two on either side."""
    chosen, by_size = set(), {size: tag for tag, size in standard.items() if tag != "F16"}
    for size in sizes:
        sides = (
            max((own for own in by_size if own <= size), default=0),
            min((own for own in by_size if own >= size), default=0),
        )
        nearest = min(filter(None, sides), key=lambda own: abs(own - size))
        chosen |= {nearest} if abs(nearest / size - 1) <= SAME_SIZE else {*filter(None, sides)}
    return [by_size[size] for size in sorted(chosen)]


def measure_peers(
    original: Subject,
    recipe: Recipe,
    made: list[tuple[Container | None, int]],
    calibrator: Calibrator,
    baseline: Evaluation,
    job: Job,
) -> list[dict[str, Any]]:
    """`made` holds the container and the bytes of each of our files."""
    assert recipe.format
    assert recipe.quantize
    model, sizes = original.model, [size for _, size in made]
    sequences = calibrator.widened(model, calibrator.windows(model), by_default=True).tokens
    if not writes_output():
        return []
    is_edited = recipe.edits or recipe.quantize.narrow
    container = recipe.format.container(model, original.tokenizer) if is_edited else made[0][0]
    assert isinstance(container, GgufContainer)
    index = next(index for index, task in enumerate(baseline.tasks) if isinstance(task, Perplexity))
    baseline = Evaluation([baseline.tasks[index]], [baseline.measurements[index]])
    tags, rows = nearest_tags(peers.standard_sizes(*container.header(original.model, {})), sizes), []
    with scratch_folder() as folder, alone():
        container.layout.write(QuantizedModel(original.model), original.tokenizer, folder / "original.gguf", 1)
        for path in peers.standard_files(folder / "original.gguf", tags, sequences, original.tokenizer):
            source, how = read_back(path, original, job)
            source = replace(source, container=container) if isinstance(source, DerivedCheckpoint) else source
            found = divergence_of(evaluate(baseline.tasks, source.load(how, original.compute), baseline))
            rows.append({"tag": path.stem, "bytes": path.stat().st_size} | found)
    return rows
