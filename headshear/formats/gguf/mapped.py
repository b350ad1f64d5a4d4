"""The layout of any model that llama.cpp's converter takes: its output, with our tensors in place of its own."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from headshear.compress.quantize.block_types import QuantizedMatrix, stacked
from headshear.compress.quantize.matrices import Embeddings, Matrix, shared_inputs_in
from headshear.compress.quantize.result import QuantizedModel
from headshear.formats.gguf.architectures import shortened_context
from headshear.formats.gguf.converter import Conversion
from headshear.formats.gguf.files import ARCHITECTURE, FLOATS, Entry, Fields, typed
from headshear.formats.gguf.general import general_fields
from headshear.formats.gguf.layout import Kinds, Layout, finite
from headshear.formats.gguf.mapping import Placement, block_of, placements, rows_of, text_parameters
from headshear.formats.gguf.template import lent_fields
from headshear.models import Model, Tokenizer, as_shape, layers_of
from headshear.models.experts import as_parameter
from headshear.system import warn
from headshear.system.disk_cache.mapped import release, stored

# What llama-quantize leaves alone: routers, tables of positions, and small or elementwise weights.
_SPARED = re.compile(
    r"_norm\.|ffn_gate_(inp|tid2eid)|ffn_router_|altup|laurel|per_layer_model_proj|position_embd|token_types|conv"
    r"|indexer|hc_|engram_gate|attn_rel_b|time_mix_(first|[wvag]\d|decay_w\d|lerp_fused)"
)
_OF_THE_FILE = ("general.", "tokenizer.", "split.", "quantize.")


def _measured(model: Model) -> dict[str, Matrix]:
    found = [*(shared for layer in layers_of(model) for shared in shared_inputs_in(layer)), *Embeddings.of(model).each]
    return {matrix.name: matrix for shared in found for matrix in shared.matrices}


class MappedLayout(Layout):
    def __init__(self, conversion: Conversion, model: Model) -> None:
        self.template, self.projector = conversion.template, conversion.projector
        self.placements, self.layers = placements(self.template, model), len(layers_of(model))
        self.shapes = {name: as_shape(model, name) for names in text_parameters(model).values() for name in names}
        # By parameter, the tensors that hold some of it.
        self.holders: dict[str, list[str]] = defaultdict(list)
        for name, placement in self.placements.items():
            for parameter in placement.parameters:
                self.holders[parameter].append(name)
        self.context = shortened_context(model, self.template.get(ARCHITECTURE))
        is_plain = all(entry.type_name == "F32" for entry in self.template.entries.values())
        self._roundable = {
            name
            for name, entry in self.template.entries.items()
            if name.endswith(".weight") and math.prod(entry.shape[:-1]) > 1 and not _SPARED.search(name)
            if entry.type_name in FLOATS and (is_plain or entry.type_name != "F32")
        }
        # The parameters that the file takes from the model.
        self.own = self._matrices(model) | {
            name for name, held in self.holders.items() if len(self.shapes[name]) == 1 and len(held) == 1
        }

    def is_whole(self, model: Model, parameter: str) -> bool:
        """Whether the file has all its rows, but for those that pad a vocabulary."""
        pieces = (piece for name in self.holders.get(parameter, ()) for piece in self.placements[name].pieces)
        rows = torch.cat([torch.empty(0), *(piece.rows for piece in pieces if piece.parameter == parameter)]).unique()
        tables = (part.weight for part in (model.get_input_embeddings(), model.get_output_embeddings()))
        is_table = any(model.get_parameter(parameter) is table for table in tables)
        return len(rows) > 0 and len(rows) == (rows[-1] + 1 if is_table else len(rows_of(model, parameter)))

    def is_idle(self, name: str) -> bool:
        """Whether the tensor belongs to a multi-token prediction head, which transformers never runs."""
        return "nextn" in name or (block_of(name) or 0) >= self.layers

    def _matrices(self, model: Model) -> set[str]:
        """Those that can be rounded under their Hessians: their rows fill whole tensors, along with others such."""
        measured = _measured(model)

        def fits(matrix: Matrix, name: str) -> bool:
            own = self.placements[name]
            is_alone = self.holders[matrix.name] == [name] and not matrix.experts
            is_alone &= sum(other.site == matrix.site for other in measured.values()) == 1
            return name in self._roundable and not own.is_transposed and (own.columns is None or is_alone)

        found = {name for name in measured if self.is_whole(model, name)}
        found = {name for name in found if all(fits(measured[name], held) for held in self.holders[name])}
        while mixed := {
            name for name in found for held in self.holders[name] if self.placements[held].parameters - found
        }:
            found -= mixed
        return found

    def _is_ours(self, name: str) -> bool:
        return name in self.placements and self.placements[name].parameters <= self.own

    def limits(self, model: Model) -> dict[str, Any]:
        ours = {name: own for name, own in self.placements.items() if self._is_ours(name)}
        others = [name for name in self.template.entries if name in self._roundable - ours.keys()]
        if strange := [name for name in others if name not in self.placements and not self.is_idle(name)]:
            warn(
                f"The converter changes the values of {len(strange)} matrices, such as {strange[0]}, so their "
                "rounding could not be scored. They keep 16 bits.",
                public=True,
            )
        merged: list[frozenset[str]] = []
        for names in (own.parameters for own in ours.values() if len(own.parameters) > 1):
            merged = [*(old for old in merged if not old & names), names.union(*(old for old in merged if old & names))]
        return {
            "frozen": frozenset(self.shapes.keys() - self.own),
            "merged": tuple(merged),
            "columns": {
                name: own.columns for own in ours.values() if own.columns is not None for name in own.parameters
            },
            "extras": {name: self.template.floats(name).flatten(0, -2) for name in others if name not in strange},
        }

    def restored(self, model: Model, parameter: str, tensors: Mapping[str, Any], dtype: torch.dtype) -> Tensor:
        """A parameter with the values of those tensors, each of which is a function that gives them."""
        rows = rows_of(model, parameter).to("cpu", dtype, copy=True)
        for name in filter(tensors.__contains__, self.holders.get(parameter, ())):
            self.placements[name].restore(tensors[name]().view(self.template.entries[name].shape), parameter, rows)
        return as_parameter(model, parameter, rows).reshape(model.get_parameter(parameter).shape)

    def with_extras(self, model: Model, rounded: Mapping[str, QuantizedMatrix]) -> dict[str, Tensor]:
        tensors = {name: matrix.values for name, matrix in rounded.items()}
        changed = (name for name, held in self.holders.items() if tensors.keys() & held)
        return {name: stored(model, self.restored(model, name, tensors, model.dtype)) for name in changed}

    def fixed_fields(self, model: Model, tokenizer: Tokenizer) -> Fields:
        return typed(general_fields(model)) | lent_fields(self.template, model, tokenizer)

    def _entry(self, model: Model, entry: Entry, kinds: Kinds) -> Entry:
        if not self._is_ours(entry.name):
            return entry.typed_as(kinds[entry.name]) if entry.name in kinds else entry
        parameter = self.placements[entry.name].pieces[0].parameter
        # Pruning asks what other widths would take, before the model is converted in those.
        if (shape := as_shape(model, parameter)) != (before := self.shapes[parameter]):
            rows = math.prod(entry.shape[:-1]) * math.prod(shape[:-1]) // math.prod(before[:-1])
            entry = entry._replace(shape=(rows, shape[-1]), bytes=entry.bytes * math.prod(shape) // math.prod(before))
        return entry.typed_as(kinds[parameter]) if parameter in kinds else entry

    def header(self, model: Model, kinds: Kinds) -> tuple[Fields, list[Entry]]:
        fields = {key: own for key, own in self.template.fields.items() if not key.startswith(_OF_THE_FILE)}
        fields = {key: own for key, own in fields.items() if own.value != []}
        entries = [self._entry(model, entry, kinds) for entry in self.template.entries.values()]
        if self.context:
            fields |= typed({f"{self.template.get(ARCHITECTURE)}.context_length": self.context})
        return {ARCHITECTURE: self.template.fields[ARCHITECTURE]} | fields, entries

    def _assembled(self, entry: Entry, placement: Placement, quantized: QuantizedModel) -> np.ndarray:
        pieces = placement.pieces
        order = torch.cat([piece.places for piece in pieces]).argsort()
        if pieces[0].parameter in quantized.matrices:
            matrix = stacked([quantized.matrices[piece.parameter].rows(piece.rows) for piece in pieces]).rows(order)
            return matrix.kind.pack(matrix)
        parts = (rows_of(quantized.model, p.parameter, quantized.unrounded(p.parameter))[p.rows] for p in pieces)
        values = torch.cat([part.cpu().float() for part in parts])[order] + placement.offset
        return finite(
            values if placement.columns is None else values[:, placement.columns], FLOATS[entry.type_name], entry.name
        )

    def data(self, quantized: QuantizedModel) -> Iterator[np.ndarray]:
        changed = quantized.matrices.keys() | quantized.rescaled.keys()
        for name, entry in self.template.entries.items():
            if name in quantized.extras:
                yield quantized.extras[name].kind.pack(quantized.extras[name])
            elif self._is_ours(name) and self.placements[name].parameters & changed:
                yield self._assembled(entry, self.placements[name], quantized)
            else:
                yield self.template.data[name].numpy()
            release()
