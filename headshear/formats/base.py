"""What every format of quantised weights provides: its options, block types, writer, reader and card text."""

import shlex
from abc import abstractmethod
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor

from headshear.checkpoints.contents import Ignored
from headshear.checkpoints.origin import Origin
from headshear.checkpoints.tokenizer_files import load_tokenizer
from headshear.checkpoints.weight_files import weight_files
from headshear.compress.quantize.block_types import BlockType
from headshear.compress.quantize.container import Container
from headshear.compress.quantize.result import QuantizedModel
from headshear.data.turns import ChatRules
from headshear.models import Model, Tokenizer
from headshear.system import InputError, Options


class NeedsOriginal(InputError):
    """The files can be read only beside the model that they were made from."""


@dataclass(frozen=True)
class Place:
    """Where a card's reader finds the model: in a folder, or in a repository."""

    folder: str
    files: Collection[str] = ()
    repository: str | None = None
    revision: str | None = None

    @property
    def is_on_main(self) -> bool:
        """Whether a runtime can fetch it by the repository's name alone."""
        return bool(self.repository) and not self.revision

    def path(self, name: str = "") -> str:
        """For a shell. The first star of a name stands for a part that is not told."""
        return "*".join(part and shlex.quote(part) for part in f"{self.folder}/{name}".rstrip("/.").split("*", 1))

    def download(self) -> list[str]:
        revision = f" --revision {self.revision}" * bool(self.revision)
        return [f"hf download {self.repository}{revision} --local-dir {self.folder}"] * bool(self.repository)


class Format(Options):
    """A subclass gives `format` its name as a default. Its other fields are keys at the top of a recipe.

    The methods that read take the `Origin` that `find` gave.
    """

    format: str
    types: ClassVar[tuple[BlockType, ...]]
    # Options that may hold a local path.
    path_options: ClassVar[tuple[str, ...]] = ()
    # Whether an output is a folder, with its config and tokenizer beside the weights.
    is_checkpoint: ClassVar[bool] = False
    # What the Hub is told loads it.
    library: ClassVar[str | None] = None
    # For an output that is no checkpoint: the names of what else it may write beside its weights.
    side_files: ClassVar[tuple[str, ...]] = ()
    # The program that runs it, where that is not transformers.
    runtime: ClassVar[str | None] = None
    # Whether `read_model` takes `stream=True`, and then leaves the weights in files.
    streams: ClassVar[bool] = False

    def check(self, model: Model, tokenizer: Tokenizer | None, is_edited: bool = False) -> None:
        """Refuse, by name, a family, tokenizer or RoPE that it cannot hold. The model may be a skeleton."""

    def check_weights(self, model: Model) -> None:
        """As `check`, for a model that has its weights and has not been edited by the run yet."""

    def sizes_skeletons(self, model: Model, tokenizer: Tokenizer) -> bool:
        """Whether `container` can do without this model's weights."""
        return True

    @abstractmethod
    def container(self, model: Model, tokenizer: Tokenizer) -> Container:
        """What it can hold of this model."""

    @abstractmethod
    def write(self, quantized: QuantizedModel, tokenizer: Tokenizer, folder: Path) -> list[Path]:
        """Write the model's files, one tensor in memory at a time, and return those that hold its weights."""

    def verify(self, origin: Origin, model: Model, tokenizer: Tokenizer) -> str | None:
        """Compare what was written with `model` in its own runtime, and say so in a sentence, or else fail."""
        return None

    def read_beside(self, origin: Origin, original: Model, tokenizer: Tokenizer, container: Container | None) -> Model:
        """In place of `read_model`, where `read_config` raises `NeedsOriginal`."""
        raise NotImplementedError

    @classmethod
    def card_text(cls, place: Place, size: dict[str, Any], is_stock: bool) -> str:
        """Markdown on how to run one size, which is an entry of the results' `sizes`."""
        return ""

    @classmethod
    def pointing_to(cls, folder: Path, file: str) -> dict[str, str]:
        """The text of those of the folder's side files that name a size, for when they are to name that file."""
        return {}

    @classmethod
    def command(cls, place: Place, size: dict[str, Any]) -> str | None:
        """The line that runs that size in the memory that was counted."""
        return None

    @classmethod
    @abstractmethod
    def find(cls, origin: Origin) -> Origin | None:
        """The model in this format that a name stands for, if there is one."""

    @classmethod
    @abstractmethod
    def read_config(cls, origin: Origin, ignored: Ignored = frozenset()) -> Any:
        """The config of the dense model."""

    @classmethod
    @abstractmethod
    def read_model(cls, origin: Origin, device: str = "auto") -> Model:
        """The float32 model that the weights stand for."""

    @classmethod
    def read_tensors(cls, origin: Origin) -> Iterator[tuple[str, Tensor]]:
        """In float32, if possible one at a time."""
        return iter(cls.read_model(origin, "cpu").state_dict().items())

    @classmethod
    @abstractmethod
    def tensor_types(cls, origin: Origin) -> dict[str, str]:
        """The name of each matrix's type, by the names of the model's parameters."""

    @classmethod
    def weight_files(cls, origin: Origin) -> list[Path]:
        return weight_files(origin)

    @classmethod
    def read_tokenizer(cls, origin: Origin, config: Any, trust_remote_code: bool) -> Tokenizer:
        return load_tokenizer(origin, config, trust_remote_code)

    @classmethod
    def borrowing(cls, origin: Origin, theirs: Tokenizer) -> Tokenizer | None:
        """The tokenizer to score it with beside a checkpoint that has this one, or None for its own."""
        return None

    @classmethod
    def chat_rules(cls, origin: Origin, borrowed: Tokenizer | None) -> ChatRules | None:
        """How its runtime holds a chat, where that is not as transformers does."""
        return None
