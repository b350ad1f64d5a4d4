"""What a GGUF file can hold of one model, and what llama.cpp makes of each choice of types."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from headshear.compress.quantize.block_types import QuantizedMatrix
from headshear.compress.quantize.container import Container
from headshear.formats.gguf import files, programs
from headshear.formats.gguf.architectures import shortened_context
from headshear.formats.gguf.block_types import DECODING_SECONDS, GGUF_TYPES
from headshear.formats.gguf.files import Entry, Fields
from headshear.formats.gguf.layout import Kinds, Layout
from headshear.formats.gguf.memory import cache_widths, device_memory
from headshear.formats.gguf.peers import standard_sizes
from headshear.models import Model, Tokenizer
from headshear.system import warn


@dataclass(frozen=True, kw_only=True)
class GgufContainer(Container):
    layout: Layout
    # The metadata that no edit changes.
    fixed: Fields

    @classmethod
    def of(cls, layout: Layout, model: Model, tokenizer: Tokenizer) -> "GgufContainer":
        fixed_bytes = files.fields_bytes(fixed := layout.fixed_fields(model, tokenizer))
        if window := shortened_context(model, layout.header(model, {})[0][files.ARCHITECTURE].value):
            warn(
                f"llama.cpp ignores this model's sliding window, so the file declares a context of {window:,} tokens, "
                "within which that makes no difference.",
                public=True,
            )

        def file_bytes(model: Model, kinds: Kinds) -> int:
            fields, entries = layout.labelled(model, kinds)
            return files.file_bytes(fixed_bytes + files.fields_bytes(fields), entries)

        side = sum(entry.bytes for entry in layout.projector.entries.values()) if layout.projector else 0
        known: dict[str, Any] = layout.limits(model) | {
            "seconds": DECODING_SECONDS,
            "side_bytes": side,
            "cache_bits": cache_widths(model),
        }
        return cls("gguf", GGUF_TYPES, file_bytes, layout=layout, fixed=fixed, **known)

    def header(self, model: Model, kinds: Kinds) -> tuple[Fields, list[Entry]]:
        fields, entries = self.layout.labelled(model, kinds)
        return fields | self.fixed, entries

    def memory(self, model: Model, types: Kinds, context: int, cache_bits: int) -> dict[str, int]:
        return device_memory(model, *self.layout.header(model, types), self.layout.projector, context, cache_bits)

    def named_bytes(self, model: Model, name: str) -> int:
        programs.require(("llama-quantize",), f"the size of {name}", "write a size such as 92MB", "size")
        return standard_sizes(*self.header(model, {}), [name])[name]

    def with_extras(self, model: Model, rounded: Mapping[str, QuantizedMatrix]) -> dict[str, Tensor]:
        return self.layout.with_extras(model, rounded)
