"""The formats by name, and telling which one a model is in."""

from typing import Any

from headshear.checkpoints.configs import AlreadyQuantized
from headshear.checkpoints.contents import Ignored
from headshear.checkpoints.origin import Origin
from headshear.checkpoints.sources import open_checkpoint
from headshear.formats.base import Format, NeedsOriginal
from headshear.formats.compressed_tensors.format import CompressedTensors
from headshear.formats.gguf.format import Gguf
from headshear.formats.mlx.format import Mlx
from headshear.system import InputError, PathLike, expanded
from headshear.system.plugins import Registry

FORMATS: Registry[Format] = Registry("headshear.formats", Format, "format", Gguf, CompressedTensors, Mlx)
DEFAULT_FORMAT = "gguf"


def find_files(
    name: PathLike, revision: str | None = None, ignored: Ignored = frozenset()
) -> tuple[Any, Origin, type[Format] | None]:
    """A model's config, its origin, and its format if it is quantised.

    In place of the config stands a `NeedsOriginal` where the files do not describe a model that headshear knows.
    """
    try:
        return *open_checkpoint(name, revision, ignored), None
    except InputError as error:
        refusal = error
    named = refusal.origin if isinstance(refusal, AlreadyQuantized) else Origin(expanded(name), revision)
    # Any file that no other format knows is taken for a GGUF.
    for kind in sorted(FORMATS.values(), key=lambda kind: kind is Gguf):
        if (origin := kind.find(named)) is not None:
            try:
                return kind.read_config(origin, ignored), origin, kind
            except NeedsOriginal as error:
                return error, origin, kind
    raise refusal
