"""Compress, quantise and edit Hugging Face language models.

The names below are the whole public interface. They load on first use, so that importing the package stays quick.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from headshear.system.errors import HeadshearError, HeadshearWarning, InputError, RunError
from headshear.system.version import VERSION

if TYPE_CHECKING:
    from headshear.api.commands import (
        compare,
        compress_model,
        edit_model,
        export,
        inspect,
        probe,
        run,
        score,
        set_size,
        sweep,
    )
    from headshear.api.in_memory import apply, edited, perplexity, save
    from headshear.api.predictions import score_predictions
    from headshear.calibration.options import Calibration
    from headshear.checkpoints.sources import load
    from headshear.compress.quantize.block_types import BlockType, QuantizedMatrix
    from headshear.compress.quantize.container import Container
    from headshear.compress.quantize.result import QuantizedModel
    from headshear.compress.recovery.distillation import Recover
    from headshear.editors import Edit, LowRank, MlpWidth, Quantize, Rope, RopeSearch, TopN, Window
    from headshear.evaluate.scores import Score
    from headshear.evaluate.task import Measurement, Task
    from headshear.formats.base import Format
    from headshear.models.changes.plans import Plan
    from headshear.publishing.run import publish
    from headshear.reports.result import Result

__version__ = VERSION

__all__ = [
    "BlockType",
    "Calibration",
    "Container",
    "Edit",
    "Format",
    "HeadshearError",
    "HeadshearWarning",
    "InputError",
    "LowRank",
    "Measurement",
    "MlpWidth",
    "Plan",
    "Quantize",
    "QuantizedMatrix",
    "QuantizedModel",
    "Recover",
    "Result",
    "Rope",
    "RopeSearch",
    "RunError",
    "Score",
    "Task",
    "TopN",
    "Window",
    "apply",
    "compare",
    "compress_model",
    "edit_model",
    "edited",
    "export",
    "inspect",
    "load",
    "perplexity",
    "probe",
    "publish",
    "run",
    "save",
    "score",
    "score_predictions",
    "set_size",
    "sweep",
]

_HOMES = {
    "api.commands": (
        "compare",
        "compress_model",
        "edit_model",
        "export",
        "inspect",
        "probe",
        "run",
        "score",
        "set_size",
        "sweep",
    ),
    "api.in_memory": ("apply", "edited", "perplexity", "save"),
    "api.predictions": ("score_predictions",),
    "calibration.options": ("Calibration",),
    "compress.recovery.distillation": ("Recover",),
    "checkpoints.sources": ("load",),
    "models.changes.plans": ("Plan",),
    "compress.quantize.block_types": ("BlockType", "QuantizedMatrix"),
    "compress.quantize.container": ("Container",),
    "compress.quantize.result": ("QuantizedModel",),
    "formats.base": ("Format",),
    "editors": ("Edit", "LowRank", "MlpWidth", "Quantize", "Rope", "RopeSearch", "TopN", "Window"),
    "evaluate.scores": ("Score",),
    "evaluate.task": ("Measurement", "Task"),
    "publishing.run": ("publish",),
    "reports.result": ("Result",),
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"headshear.{home}"), name)
    raise AttributeError(f"module 'headshear' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
