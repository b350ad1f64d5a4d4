"""The layout of a family that headshear knows itself, which needs no converter."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from headshear.compress.quantize.result import QuantizedModel
from headshear.formats.gguf.architectures import (
    ARCHITECTURES,
    SCALES,
    architecture_name,
    held_hyperparameters,
    shortened_context,
    window_period,
)
from headshear.formats.gguf.block_types import GGUF_TYPES
from headshear.formats.gguf.converter import WAY_TO_IT
from headshear.formats.gguf.files import ARCHITECTURE, Entry, Fields, GgufFile, typed
from headshear.formats.gguf.general import general_fields
from headshear.formats.gguf.hyperparameters import Hyperparameters
from headshear.formats.gguf.layout import Kinds, Layout, finite
from headshear.formats.gguf.rope import rope_fields
from headshear.formats.gguf.template import lent_fields, lent_numbers, require_same_kind, require_same_tokenizer
from headshear.formats.gguf.tensors import Slot, slots_of
from headshear.formats.gguf.vocabulary import TOKENS, tokenizer_fields
from headshear.models import Model, Tokenizer, as_shape, dimensions, family_name
from headshear.system import InputError
from headshear.system.disk_cache.mapped import release


def _architecture_fields(numbers: Hyperparameters, vocabulary: int) -> dict[str, Any]:
    architecture, widths = ARCHITECTURES[numbers.family], numbers.mlp_widths
    fields: dict[str, Any] = {
        "vocab_size": vocabulary,
        "block_count": len(widths),
        "context_length": numbers.context,
        "embedding_length": numbers.hidden,
        "feed_forward_length": list(widths) if len(set(widths)) > 1 else widths[0],
        "attention.head_count": numbers.heads,
        "attention.head_count_kv": numbers.kv_heads,
        "attention.key_length": numbers.head_dim,
        "attention.value_length": numbers.head_dim,
        "attn_logit_softcapping": float(numbers.score_cap) if numbers.score_cap else None,
        "final_logit_softcapping": float(numbers.logit_cap) if numbers.logit_cap else None,
    }
    fields |= {SCALES[key]: value for key, value in numbers.multipliers.items()}
    if mixture := numbers.mixture:
        fields |= {"expert_count": mixture.count, "expert_used_count": mixture.chosen}
        fields["expert_feed_forward_length"] = mixture.width
        fields["expert_shared_feed_forward_length"] = mixture.shared_width or None
    if architecture.window_period or architecture.lists_windows:
        fields["attention.sliding_window"] = next(filter(None, numbers.windows), numbers.context)
        pattern = [*map(bool, numbers.windows)] if architecture.lists_windows else window_period(numbers)
        fields["attention.sliding_window_pattern"] = pattern
    if architecture.name == "gptneox":
        fields["use_parallel_residual"] = bool(numbers.parallel_residual)
    epsilon = "attention.layer_norm_epsilon" if architecture.name == "gptneox" else "attention.layer_norm_rms_epsilon"
    return fields | {epsilon: float(numbers.norm_epsilon)}


def _tensor_data(slot: Slot, quantized: QuantizedModel) -> np.ndarray:
    if (matrix := quantized.matrices.get(slot.parameter)) is None:
        values = slot.stored(quantized.unrounded(slot.parameter))
        return finite(values, torch.float32 if slot.is_float32 else torch.float16, slot.parameter)
    if matrix.codes.shape != (shape := as_shape(quantized.model, slot.parameter)):
        shapes = f"{list(matrix.codes.shape)}, and the model's is {list(shape)}"
        raise InputError(f"the rounded {slot.parameter} is {shapes}. Round it after any other edit.", "format")
    return matrix.kind.pack(matrix.rows(slot.rows()))


class TableLayout(Layout):
    """A template lends it no more than its tokenizer and a few numbers, so it holds an edited model too."""

    def __init__(self, template: GgufFile | None = None) -> None:
        self.template = template

    def check(self, model: Model, tokenizer: Tokenizer | None) -> None:
        rope_fields(numbers := held_hyperparameters(model))
        if self.template:
            require_same_kind(self.template, numbers)
            if tokenizer is not None:
                require_same_tokenizer(self.template, model, tokenizer)
        elif ARCHITECTURES[numbers.family].needs_template:
            raise InputError(f"a {numbers.family} model is written as gguf only with help. {WAY_TO_IT}", "format")
        if tokenizer is not None:
            self.fixed_fields(model, tokenizer)

    def _vocabulary(self, model: Model) -> int:
        return len(self.template.get(TOKENS)) if self.template else dimensions(model).vocabulary

    def fixed_fields(self, model: Model, tokenizer: Tokenizer) -> Fields:
        own = lent_fields(self.template, model, tokenizer) if self.template else tokenizer_fields(model, tokenizer)
        return typed(general_fields(model) | own)

    def header(self, model: Model, kinds: Kinds) -> tuple[Fields, list[Entry]]:
        numbers, vocabulary = held_hyperparameters(model), self._vocabulary(model)
        (rope, tables), slots = rope_fields(numbers), slots_of(model, numbers, vocabulary)
        shapes = {slot.parameter: slot.shape for slot in slots if not slot.is_float32}
        for name, kind in kinds.items():
            shape = shapes.get(name, ())
            if not shape or kind not in GGUF_TYPES or not kind.fits((shape[-2], shape[-1])):
                raise InputError(
                    f"gguf cannot hold {name} as {kind.name}. It takes matrices of whole GGUF blocks.", "format"
                )
        entries = [Entry(name, (len(table),), "F32", 4 * len(table)) for name, table in tables.items()]
        entries += [slot.entry(kinds.get(slot.parameter)) for slot in slots]
        own = lent_numbers(self.template) if self.template else {}
        name, own = architecture_name(numbers), own | typed(_architecture_fields(numbers, vocabulary) | rope)
        own |= typed({"context_length": shortened_context(model, name)})
        return typed({ARCHITECTURE: name}) | {f"{name}.{key}": field for key, field in own.items()}, entries

    def limits(self, model: Model) -> dict[str, Any]:
        return {"uneven_mlps": ARCHITECTURES[family_name(model)].uneven is not None}

    def data(self, quantized: QuantizedModel) -> Iterator[np.ndarray]:
        numbers = held_hyperparameters(quantized.model)
        for table in rope_fields(numbers)[1].values():
            yield np.array(table, np.float32)
        for slot in slots_of(quantized.model, numbers, self._vocabulary(quantized.model)):
            yield _tensor_data(slot, quantized)
            release()
