"""What every edit provides."""

from abc import abstractmethod
from typing import Any, ClassVar, Self

from headshear.calibration.calibrator import Calibrator
from headshear.calibration.options import Calibration
from headshear.execution.workload import Needs, Workload
from headshear.models import Model, Plan
from headshear.system import Options


class Stage(Options):
    """An entry of a recipe's `edits`: a frozen set of options that is also its own schema."""

    type: str
    # What it does, in a few words, for the model card.
    effect: ClassVar[str | None] = None
    # Options that may hold a local path. They are resolved from a recipe's folder, and recorded by name alone.
    path_options: ClassVar[tuple[str, ...]] = ()
    # Options that say how much to save. A sweep puts them along its axis, and measures once for all their values.
    budget_options: ClassVar[tuple[str, ...]] = ()

    def check(self, model: Model) -> None:
        """Refuse, with an `InputError`, options that do not fit the model. It may have shapes but no values."""

    def needs(self, load: Workload, calibration: Calibration) -> Needs:
        """The tokens, memory, disk and work that it will take."""
        return Needs(is_bounded=False)

    def foreseen_warnings(self, model: Model) -> None:
        """Give those that the model's shapes already tell."""


class Edit(Stage):
    """A subclass gives `type` its name as a default, declares its options as fields, and writes `plan`."""

    @abstractmethod
    def plan(self, model: Model, calibrator: Calibrator) -> Plan:
        """Work out the changes, and leave the model as it was. `calibrator.windows(model)` gives tokens to measure."""

    def for_default_text(self, model: Model) -> Self:
        """Itself, in a recipe that names no calibration text."""
        return self

    def for_runtime(self, runtime: str | None) -> Self:
        """Itself, in a recipe whose output that program is to run."""
        return self

    def outline(self, model: Model) -> Plan:
        """A plan with the kinds of settings and RoPE that `plan` may make, so that a format can refuse them early."""
        return Plan()

    def predict(self, model: Model, sizes: dict[str, int]) -> int | None:
        """Parameters that the edit will remove from parts of these sizes, or None if only measuring can tell."""
        return 0

    def cache_context(self, declared: int) -> int | None:
        """The length at which the edit counts the KV cache, if it shrinks it. The config declares `declared`."""
        return None

    def cache_bytes(self, model: Model) -> int | None:
        """What the KV cache will hold at that length."""
        return None

    def default_tasks(self) -> list[dict[str, Any]]:
        """Those that show what it may break, beside perplexity."""
        return []

    def parts(self) -> tuple[str, ...]:
        """The parts of a layer that the edit may shrink: some of qk, v, o and mlp."""
        return ()

    def targeted(self) -> tuple[str, ...]:
        """Those parts, or q or k where it leaves the other alone."""
        return self.parts()
