"""How one model is laid out as a GGUF file. The table of families gives that, or else the converter's output does."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from torch import Tensor

from headshear.compress.quantize.block_types import BlockType, QuantizedMatrix
from headshear.compress.quantize.result import QuantizedModel
from headshear.formats.gguf import files
from headshear.formats.gguf.files import Entry, Fields, GgufFile, typed
from headshear.models import Model, Tokenizer
from headshear.system import InputError
from headshear.system.devices import is_finite

Kinds = Mapping[str, BlockType]


def finite(values: Tensor, dtype: torch.dtype, name: str) -> np.ndarray:
    """The bytes of a tensor that is not rounded."""
    if not is_finite(values := values.detach().to("cpu", dtype)):
        raise InputError(f"{name} is not finite in {dtype}. Use another format.", "format")
    return values.contiguous().view(torch.uint8).numpy()


class Layout(ABC):
    # What goes beside the file, for a model that also reads images or sound.
    projector: GgufFile | None = None

    @abstractmethod
    def fixed_fields(self, model: Model, tokenizer: Tokenizer) -> Fields:
        """The metadata that no edit changes."""

    @abstractmethod
    def header(self, model: Model, kinds: Kinds) -> tuple[Fields, list[Entry]]:
        """The architecture's metadata, and the tensors. The model may be a skeleton."""

    @abstractmethod
    def data(self, quantized: QuantizedModel) -> Iterator[np.ndarray]:
        """In the order of the header."""

    @abstractmethod
    def limits(self, model: Model) -> dict[str, Any]:
        """The fields of its `Container`."""

    def with_extras(self, model: Model, rounded: Mapping[str, QuantizedMatrix]) -> dict[str, Tensor]:
        return {}

    def labelled(self, model: Model, kinds: Kinds, file_type: int = 0) -> tuple[Fields, list[Entry]]:
        fields, entries = self.header(model, kinds)
        labels = {"general.file_type": file_type, "general.quantization_version": gguf.GGML_QUANT_VERSION}
        return fields | typed(labels), entries

    def write(self, quantized: QuantizedModel, tokenizer: Tokenizer, path: Path, file_type: int) -> None:
        fields, entries = self.labelled(quantized.model, quantized.types, file_type)
        files.write_file(path, fields | self.fixed_fields(quantized.model, tokenizer), entries, self.data(quantized))
