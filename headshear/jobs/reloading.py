"""The model to score for each size that a run has written: read back from its files, wherever that is possible."""

import itertools
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from headshear.evaluate.task import Subject
from headshear.jobs import phases
from headshear.jobs.job import Job
from headshear.jobs.model_folder import Written
from headshear.jobs.models import DerivedCheckpoint, LiveModel, ModelSource, QuantizedCheckpoint, find_model
from headshear.jobs.resources.footprint import expands_in_memory
from headshear.models import installed, snapshot
from headshear.recipes.applying import history_of
from headshear.recipes.schema import Recipe
from headshear.system import begin
from headshear.system.processes import alone, count, gathered, writes_output


def read_back(place: Path, beside: Subject, job: Job) -> tuple[ModelSource, Job]:
    """A file or folder that was made from that model, and how to load it."""
    source = find_model(place).paired_with(LiveModel(beside.model, beside.tokenizer), job)
    is_large = (
        isinstance(source, QuantizedCheckpoint) and source.streams and not expands_in_memory(beside.model, job.device)
    )
    return source, replace(job, stream=job.stream or is_large)


class Reloading:
    """Made while the model is still edited. It keeps the edited weights only if the files cannot stand in for them."""

    def __init__(self, edited: Subject, sizes: list[Written], recipe: Recipe, job: Job) -> None:
        self.sizes, self.format, self.compute = sizes, recipe.format, edited.compute
        self.sources = [read_back(size.place, edited, job) for size in sizes]
        # A process that writes no files may not even see them, and some formats expand only whole, on one device.
        is_spread = recipe.format and (job.device_map or count() > 1 or (job.stream and not recipe.format.streams))
        self.in_memory = edited if is_spread or not writes_output() else None
        is_needed = self.in_memory or any(isinstance(source, DerivedCheckpoint) for source, _ in self.sources)
        self.redo = snapshot(edited.model) if is_needed else None

    def _verified(self, index: int, subject: Subject) -> Subject:
        if self.format and writes_output() and isinstance(source := self.sources[index][0], QuantizedCheckpoint):
            with alone():
                self.sizes[index].runtime = self.format.verify(source.files, subject.model, subject.tokenizer)
        return subject

    def _from_memory(self, edited: Subject, folder: Path) -> Iterator[Subject]:
        # Even where the weights are not read back, it is the file that says how a chat is held.
        own = [
            (source.tokenizer(job), source.format.chat_rules(source.files, source.borrowed))
            for source, job in self.sources[:1]
            if isinstance(source, QuantizedCheckpoint)
        ]
        # Without a format, the writing process reloads its files and never comes here.
        tokenizer, rules = gathered(own)[0] if self.format else (edited.tokenizer, None)
        for quantized in history_of(edited.model).quantized or [None]:
            with installed(edited.model, quantized.expanded()) if quantized else nullcontext():
                yield replace(edited, tokenizer=tokenizer, output=folder, checkpoint=None, chat_rules=rules)

    def subjects(self, folder: Path) -> Iterator[Subject]:
        """Each has been checked in its own runtime. Let go of one before asking for the next."""
        if self.redo:
            self.redo()
        begin(phases.RELOADING)
        loaded = (source.load(job, self.compute, folder) for source, job in self.sources)
        return map(
            self._verified, itertools.count(), self._from_memory(self.in_memory, folder) if self.in_memory else loaded
        )
