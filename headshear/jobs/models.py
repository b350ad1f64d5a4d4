"""The model that a job works on: a checkpoint that has yet to be loaded, or a model that the caller holds."""

import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from headshear.checkpoints.contents import Ignored, checkpoint_digest, ignoring
from headshear.checkpoints.loading import load_model
from headshear.checkpoints.origin import Origin, origin_of
from headshear.checkpoints.splitting import as_published
from headshear.checkpoints.tokenizer_files import load_tokenizer
from headshear.compress.quantize.container import Container
from headshear.evaluate.task import Subject, Task
from headshear.execution.precision import pick_dtype
from headshear.formats.base import Format, NeedsOriginal
from headshear.formats.registry import find_files
from headshear.formats.type_maps import found_types
from headshear.jobs.savings import current_sizes
from headshear.models import Model, Sizes, Tokenizer, require_supported, skeleton
from headshear.models.identity import model_digest, tokenizer_digest
from headshear.recipes.applying import history_of
from headshear.system import Compute, InputError, log, parse
from headshear.system.devices import dtype_name
from headshear.system.disk_cache.entries import key_digest


@dataclass(frozen=True)
class Loading:
    """How a model is read."""

    device: str = "auto"
    trust_remote_code: bool = False
    ignore_adapter: bool = False
    ignore_model_code: bool = False
    dry_run: bool = False
    # None until resources/admission.py has decided.
    stream: bool | None = None
    device_map: str | None = None
    # The options of the format of a quantised model, such as its converter.
    reading: dict[str, Any] = field(default_factory=dict)

    @property
    def ignored(self) -> Ignored:
        return ignoring(self.ignore_adapter, self.ignore_model_code)


def model_record(origin: Origin) -> dict[str, Any]:
    return {"name": origin.name, "revision": origin.revision, "local": origin.is_local}


def original_record(origin: Origin) -> dict[str, Any]:
    """For the model that an output was made from, which a later evaluation has to know again."""
    return model_record(origin) | {"digest": checkpoint_digest(origin)}


class ModelSource(ABC):
    @property
    @abstractmethod
    def origin(self) -> Origin | None:
        """Where its files are, if it has any."""

    @abstractmethod
    def skeleton(self) -> Model:
        """A model with its shapes, and perhaps no values."""

    @abstractmethod
    def tokenizer(self, job: Loading) -> Tokenizer: ...

    @abstractmethod
    def load(self, job: Loading, compute: Compute, output: Path | None = None) -> Subject: ...

    @abstractmethod
    def version(self) -> str | None:
        """What tells it from other models of its name, beside the times of its files."""

    @property
    def record(self) -> dict[str, Any]:
        return model_record(self.origin) if self.origin else {"name": "A model", "revision": None, "local": True}

    @property
    def name(self) -> str:
        return self.record["name"]

    @property
    def paths(self) -> list[str]:
        return [self.origin.location] if self.origin else []

    @property
    def streams(self) -> bool:
        """Whether it can be loaded with its weights left in files."""
        return False

    def sizes(self) -> Sizes:
        return Sizes.of(self.skeleton())

    def types(self) -> dict[str, str]:
        """The block type of each matrix, if it is quantised."""
        return {}

    def paired_with(self, other: "ModelSource", job: Loading) -> "ModelSource":
        """Itself, set up to be compared with `other`."""
        return self

    def require_editable(self) -> None:
        """Refuse one that can only be measured."""
        return

    def check_tasks(self, tasks: Sequence[Task], job: Loading) -> None:
        """A dry run checks without the tokenizer, since a config alone may be at hand."""
        model, tokenizer = self.skeleton(), None if job.dry_run else self.tokenizer(job)
        for task in tasks:
            if not job.trust_remote_code and (file := task.local_code()):
                raise InputError(f"{task.task}: {file} runs Python code. Read it, then pass --trust-remote-code.")
            task.check(model, tokenizer)


@dataclass(frozen=True, eq=False)
class _InFiles(ModelSource):
    """A supported model whose weights have not been loaded, or even downloaded, yet."""

    config: Any
    files: Origin

    @property
    def origin(self) -> Origin:
        return self.files

    def version(self) -> str | None:
        return self.origin.revision


class Checkpoint(_InFiles):
    streams = True

    def skeleton(self) -> Model:
        return skeleton(self.config)

    def tokenizer(self, job: Loading) -> Tokenizer:
        return load_tokenizer(self.origin, self.config, job.trust_remote_code)

    def load(self, job: Loading, compute: Compute, output: Path | None = None) -> Subject:
        tokenizer = self.tokenizer(job)
        model = load_model(self.origin, self.config, job.device, device_map=job.device_map, stream=bool(job.stream))
        if job.device_map and any(parameter.is_meta for parameter in model.parameters()):
            raise InputError("the model does not fit on these devices. Use --stream instead.", "device_map")
        log.info("Running on %s, with matrix products in %s.", model.device, dtype_name(pick_dtype(model, compute)))
        return Subject(model, tokenizer, compute, output, self.origin)


@dataclass(frozen=True, eq=False)
class QuantizedCheckpoint(_InFiles):
    format: type[Format]
    # For text, if it is read through the tokenizer of the model that it is compared with.
    borrowed: Tokenizer | None = None

    @property
    def streams(self) -> bool:
        return self.format.streams

    def skeleton(self) -> Model:
        return skeleton(self.config).float()

    def sizes(self) -> Sizes:
        """Its KV cache counts at 16 bits, as the runtimes keep it."""
        return replace(
            Sizes.of(self.skeleton().half()),
            bytes=sum(file.stat().st_size for file in self.format.weight_files(self.files)),
        )

    def types(self) -> dict[str, str]:
        return self.format.tensor_types(self.files)

    def require_editable(self) -> None:
        kind = self.format.model_fields["format"].default
        raise InputError(f"{self.name} is quantised ({kind}). Start from the unquantised model.", "model")

    def tokenizer(self, job: Loading) -> Tokenizer:
        return self.borrowed or self.format.read_tokenizer(self.files, self.config, job.trust_remote_code)

    def paired_with(self, other: ModelSource, job: Loading) -> ModelSource:
        if isinstance(other, QuantizedCheckpoint) or self.borrowed or job.dry_run:
            return self
        return replace(self, borrowed=self.format.borrowing(self.files, other.tokenizer(job)))

    def check_tasks(self, tasks: Sequence[Task], job: Loading) -> None:
        if any(task.task == "cost" for task in tasks):
            raise InputError(
                f"cost would time {self.name} expanded. Time it in its own runtime, such as llama-bench.", "tasks"
            )
        if job.device_map or (job.stream and not self.format.streams):
            option = "device_map" if job.device_map else "stream"
            raise InputError(f"{self.name} is expanded on one device, in float32. Leave this out.", option)
        super().check_tasks(tasks, job)

    def load(self, job: Loading, compute: Compute, output: Path | None = None) -> Subject:
        model, rules = self._read(job, compute), self.format.chat_rules(self.files, self.borrowed)
        return Subject(model, self.tokenizer(job), compute, output, chat_rules=rules)

    def _read(self, job: Loading, compute: Compute) -> Model:
        return self.format.read_model(self.files, job.device, **({"stream": True} if job.stream else {}))


@dataclass(frozen=True, eq=False)
class DerivedCheckpoint(QuantizedCheckpoint):
    """One that is read into its original's class. Until it is paired with that, `config` says why it cannot be."""

    original: ModelSource | None = None
    # What it was written for, if that is known, which spares converting the original again.
    container: Container | None = None

    def _original(self) -> ModelSource:
        if self.original is None:
            raise self.config
        return self.original

    def skeleton(self) -> Model:
        return skeleton(self._original().skeleton().config).float()

    def paired_with(self, other: ModelSource, job: Loading) -> ModelSource:
        if isinstance(other, QuantizedCheckpoint) or self.original:
            return self
        return QuantizedCheckpoint.paired_with(replace(self, original=other), other, job)

    def _read(self, job: Loading, compute: Compute) -> Model:
        original = (source := self._original()).load(Loading() if isinstance(source, LiveModel) else job, compute)
        container = next((own.container for own in history_of(original.model).quantized), self.container)
        return parse(self.format, job.reading).read_beside(self.files, original.model, original.tokenizer, container)


@dataclass(frozen=True, eq=False)
class LiveModel(ModelSource):
    """It may have been changed since it was loaded, so its files never stand in for it."""

    model: Model
    given_tokenizer: Tokenizer | None

    @property
    def origin(self) -> Origin | None:
        return origin_of(self.model)

    def version(self) -> str:
        tokens = self.given_tokenizer and tokenizer_digest(self.model, self.given_tokenizer)
        return key_digest({"model": model_digest(self.model), "tokens": tokens})

    def skeleton(self) -> Model:
        return self.model

    def sizes(self) -> Sizes:
        return current_sizes(self.model)

    def types(self) -> dict[str, str]:
        return found_types(history_of(self.model).findings)

    def require_editable(self) -> None:
        if self.types():
            raise InputError(
                "it has been quantised in memory, and can only be scored or saved. Quantise last.", "model"
            )

    def tokenizer(self, job: Loading) -> Tokenizer:
        if self.given_tokenizer is not None:
            return self.given_tokenizer
        if self.origin is None:
            raise InputError("the model was built in memory, and has no files to load one from. Pass it.", "tokenizer")
        return load_tokenizer(self.origin, self.model.config, job.trust_remote_code)

    def load(self, job: Loading, compute: Compute, output: Path | None = None) -> Subject:
        if job.stream or job.device_map or job.device not in ("auto", self.model.device.type, str(self.model.device)):
            raise InputError("stream, device and `device_map` are for loading. Move the live model yourself instead.")
        return Subject(self.model, self.tokenizer(job), compute, output)


def find_model(
    model: Any, tokenizer: Tokenizer | None = None, revision: str | None = None, ignored: Ignored = frozenset()
) -> ModelSource:
    if isinstance(model, str | os.PathLike):
        if tokenizer is not None:
            raise InputError(f"{model} brings its own. Leave it out, or pass a live model.", "tokenizer")
        config, origin, kind = find_files(model, revision, ignored)
        quantized = DerivedCheckpoint if isinstance(config, NeedsOriginal) else QuantizedCheckpoint
        return quantized(config, origin, kind) if kind else Checkpoint(config, origin)
    require_supported(model)
    if revision is not None:
        raise InputError(f"{revision!r} is for a Hub name, and the model is already loaded. Leave it out.", "revision")
    return LiveModel(model, tokenizer and as_published(tokenizer))
