"""A folder for mlx-lm. Writing it needs no MLX."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
from torch import Tensor

from headshear.checkpoints.origin import Origin
from headshear.checkpoints.weight_files import weight_files
from headshear.checkpoints.writing import write_all_but_weights
from headshear.compress.quantize.block_types import BlockType
from headshear.compress.quantize.container import Container
from headshear.compress.quantize.result import QuantizedModel
from headshear.formats.agreement import SHORT_TEXT, require_same_logits
from headshear.formats.base import Format, Place
from headshear.formats.folders import dense_model
from headshear.formats.mlx import reading
from headshear.formats.mlx.families import config_values
from headshear.formats.mlx.tensors import AFFINE_TYPES, code_bits, entries_of, values_of
from headshear.formats.sharding import sharded_bytes, write_sharded
from headshear.models import Model, Tokenizer, dimensions, layers_of
from headshear.models.costs import CACHE_DTYPE, kv_cache_bytes
from headshear.reports.markdown import fenced
from headshear.system import RunError, first_line

# mlx-lm reads a prompt this many tokens at a time.
_STEP = 2048


class _Container(Container):
    def memory(self, model: Model, types: Mapping[str, BlockType], context: int, cache_bits: int) -> dict[str, int]:
        widest = 3 * max(layer.description.mlp.width for layer in layers_of(model)) + 8 * dimensions(model).hidden
        cache, buffers = kv_cache_bytes(model, CACHE_DTYPE, context + 256), 2 * min(context, _STEP) * (widest + context)
        return {"weights": self.file_bytes(model, types), "KV cache": cache, "buffers": buffers}


class Mlx(Format):
    types: ClassVar[tuple[BlockType, ...]] = AFFINE_TYPES
    is_checkpoint: ClassVar[bool] = True
    library: ClassVar[str] = "mlx"

    format: Literal["mlx"] = "mlx"

    def check(self, model: Model, tokenizer: Tokenizer | None, is_edited: bool = False) -> None:
        config_values(model)

    def container(self, model: Model, tokenizer: Tokenizer) -> Container:
        tables = {name: own.detach() for name, own in model.named_parameters() if "embed_tokens_per_layer" in name}
        return _Container("mlx", self.types, lambda *both: sharded_bytes(entries_of(*both)), extras=tables)

    def write(self, quantized: QuantizedModel, tokenizer: Tokenizer, folder: Path) -> list[Path]:
        model, types, entries = quantized.model, quantized.types, entries_of(quantized.model, quantized.types)
        given = model.state_dict() | quantized.rescaled | quantized.matrices | quantized.extras
        write_sharded(entries, lambda name: values_of(given[name], entries[name]), folder)
        section: dict[str, Any] = {"group_size": 64, "bits": 4, "mode": "affine"}
        for name, kind in types.items():
            paths = (entry.key.removesuffix(".weight") for entry in entries[name][::3])
            section |= {path: {"group_size": kind.group, "bits": code_bits(kind)} for path in paths}
        write_all_but_weights(model, tokenizer, folder, config_values(model) | {"quantization": section})
        return weight_files(Origin(str(folder.absolute())))

    def verify(self, origin: Origin, model: Model, tokenizer: Tokenizer) -> str:
        try:
            import mlx.core as mx
            import mlx_lm
        except ImportError:
            return "The folder was not checked in mlx-lm, which was not installed."
        tokens = tokenizer.encode(SHORT_TEXT)
        try:
            (theirs := mlx_lm.utils.load_model(origin.folder)[0]).set_dtype(mx.float32)
            logits = np.array(theirs(mx.array([tokens])))
        except Exception as error:  # mlx-lm has no errors of its own.
            raise RunError(f"mlx-lm cannot run the folder ({first_line(error)}). Upgrade it.") from None
        nearness = require_same_logits(model, tokens, logits, "mlx-lm", None)
        return f"Checked in mlx-lm {mlx_lm.__version__}: the logits are {nearness}."

    @classmethod
    def card_text(cls, place: Place, size: dict[str, Any], is_stock: bool) -> str:
        name = place.repository if place.is_on_main else place.path(size["file"])
        lines = [*place.download() * bool(place.revision), f'mlx_lm.generate --model {name} --prompt "Hello"']
        return "In [mlx-lm](https://github.com/ml-explore/mlx-lm), on text alone:\n\n" + fenced("\n".join(lines), "sh")

    find = staticmethod(reading.find)
    read_config = staticmethod(reading.read_config)

    @classmethod
    def read_tensors(cls, origin: Origin) -> Iterator[tuple[str, Tensor]]:
        return ((name, values) for name, values, _ in reading.read_tensors(origin))

    @classmethod
    def read_model(cls, origin: Origin, device: str = "auto") -> Model:
        return dense_model(origin, cls.read_config(origin), dict(cls.read_tensors(origin)), device)

    @classmethod
    def tensor_types(cls, origin: Origin) -> dict[str, str]:
        return {name: kind for name, values, kind in reading.read_tensors(origin, True) if values.ndim > 1}
