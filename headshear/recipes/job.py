"""What a command needs beyond a recipe, and the checks that it makes before any long work."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from headshear.core.anatomy import Model, Tokenizer
from headshear.core.checkpoints import load_model, load_tokenizer
from headshear.core.configs import Origin, load_config, skeleton
from headshear.core.devices import dtype_name, pick_device, pick_dtype
from headshear.core.folders import check_output
from headshear.core.options import Compute
from headshear.core.progress import log
from headshear.evaluate.task import Subject, Task


@dataclass(frozen=True)
class Job:
    """The settings of one run that do not decide its result."""

    output: Path | None = None
    overwrite: bool = False
    device: str = "auto"
    batch_size: int | None = None
    trust_remote_code: bool = False
    dry_run: bool = False

    def check(self, *inputs: str) -> None:
        """Refuse a device that is absent, or an output that would replace one of `inputs` or someone's files."""
        pick_device(self.device)
        if self.output is not None:
            check_output(self.output, self.overwrite, inputs)


@dataclass(frozen=True)
class Checkpoint:
    """A supported model whose weights have not been loaded, or even downloaded, yet."""

    config: Any
    origin: Origin

    @classmethod
    def find(cls, name: str, revision: str | None = None) -> "Checkpoint":
        return cls(*load_config(name, revision))

    def skeleton(self) -> Model:
        return skeleton(self.config)

    def tokenizer(self, job: Job) -> Tokenizer:
        return load_tokenizer(self.origin, self.config, job.trust_remote_code)

    def check_tasks(self, tasks: Sequence[Task], job: Job) -> None:
        """A dry run checks without the tokenizer, since a config alone may be at hand."""
        model, tokenizer = self.skeleton(), None if job.dry_run else self.tokenizer(job)
        for task in tasks:
            task.check(model, tokenizer)

    def load(self, job: Job, compute: Compute, output: Path | None = None) -> Subject:
        tokenizer, model = self.tokenizer(job), load_model(self.origin, self.config, job.device)
        log.info("Running on %s, with matrix products in %s.", model.device, dtype_name(pick_dtype(model, compute)))
        return Subject(model, tokenizer, compute, output, self.origin)
