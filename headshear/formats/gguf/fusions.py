"""The converter joins some tensors or not, by its version and options. This reads a file in either form."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from headshear.formats.gguf.files import GgufFile

# Each tensor that is others' rows, one after the other. A part may be fused itself.
_PARTS = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
}


@dataclass(frozen=True)
class Source:
    """Where a tensor lies in a file: it is these rows of these tensors together."""

    names: tuple[str, ...]
    rows: slice

    def values(self, file: GgufFile) -> Tensor:
        parts, axis = [file.values(name) for name in self.names], _row_axis(self.names[0])
        whole = torch.cat(parts, axis) if parts[1:] else parts[0]
        return whole[..., self.rows] if axis == -1 or whole.ndim == 1 else whole[..., self.rows, :]


def _row_axis(name: str) -> int:
    return -1 if name.endswith(".bias") else -2


def _renamed(name: str, kind: str) -> str:
    *place, _, ending = name.split(".")
    return ".".join([*place, kind, ending])


def _source(name: str, wanted: Mapping[str, tuple[int, ...]], file: GgufFile) -> Source | None:
    held, axis = {own: entry.shape for own, entry in file.entries.items()}, _row_axis(name)
    for fused, kinds in _PARTS.items():
        whole, parts = _renamed(name, fused), tuple(_renamed(name, kind) for kind in kinds)
        if name == whole and held.keys() >= {*parts}:
            return Source(parts, slice(None))
        if name in parts and whole in held and wanted.keys() >= {*parts}:
            sizes = [wanted[part][axis] for part in parts]
            start = sum(sizes[: parts.index(name)])
            return (
                Source((whole,), slice(start, start + wanted[name][axis])) if sum(sizes) == held[whole][axis] else None
            )
    return None


def sources_in(file: GgufFile, wanted: Mapping[str, tuple[int, ...]]) -> dict[str, Source]:
    """For those of the wanted tensors that the file has. `wanted` gives their shapes."""
    found = {
        name: Source((name,), slice(None)) if name in file.entries else _source(name, wanted, file)
        for name in wanted
        if "." in name or name in file.entries
    }
    return {name: source for name, source in found.items() if source}
