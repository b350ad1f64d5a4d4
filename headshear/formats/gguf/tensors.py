"""Where each of a model's parameters goes in the file: its name there, its row order and any offset."""

import math
import re
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from headshear.compress.quantize.block_types import BlockType
from headshear.formats.gguf.architectures import ARCHITECTURES, refusal
from headshear.formats.gguf.files import Entry
from headshear.formats.gguf.hyperparameters import Hyperparameters
from headshear.models import Model

EMBEDDING, OUTPUT = "token_embd.weight", "output.weight"
# By the last part of a module's name.
_NAMES = {
    module: name
    for name, modules in {
        "token_embd": "embed_tokens embed_in",
        "output": "lm_head embed_out",
        "output_norm": "norm final_layer_norm",
        "attn_norm": "input_layernorm",
        "attn_q": "q_proj",
        "attn_k": "k_proj",
        "attn_v": "v_proj",
        "attn_qkv": "qkv_proj query_key_value",
        "attn_q_norm": "q_norm",
        "attn_k_norm": "k_norm",
        "attn_output": "o_proj dense",
        "attn_sinks": "sinks",
        "ffn_norm": "post_attention_layernorm pre_feedforward_layernorm",
        "ffn_gate": "gate_proj",
        "ffn_up": "up_proj gate_up_proj dense_h_to_4h",
        "ffn_down": "down_proj dense_4h_to_h output_linear",
        "ffn_gate_inp": "gate",
        "ffn_gate_inp_shexp": "shared_expert_gate",
        "post_ffw_norm": "post_feedforward_layernorm",
    }.items()
    for module in modules.split()
}
# In these the name means what it says. In the others that norm is the MLP's first step.
_NORM_AFTER_ATTENTION = ("gemma2", "gemma3_text", "olmo2")
_PARAMETER = re.compile(r"(?:.*\.layers\.(\d+)\.)?(?:.*\.)?(\w+)\.(weight|bias)")
_MLP_PARAMETER = re.compile(r".*\.layers\.(\d+)\.(?:mlp\.)?(experts|shared_expert|shared_mlp)\.(\w+)(?:\.weight)?")


@dataclass(frozen=True)
class Slot:
    """One tensor of the file."""

    name: str
    parameter: str
    # In the file, which may leave out the last rows of a padded vocabulary.
    shape: tuple[int, ...]
    # The rows are seen as an array of this shape, in which these two axes change places.
    regrouping: tuple[tuple[int, ...], int, int] | None = None
    offset: float = 0.0
    # Which half of the parameter's rows it holds, or of each expert's, if the file keeps the gate and the rest apart.
    half: int | None = None

    @property
    def is_float32(self) -> bool:
        """Vectors and routers are never rounded."""
        return len(self.shape) == 1 or "ffn_gate_inp" in self.name

    def rows(self) -> Tensor | slice:
        """The parameter's rows, in the file's order."""
        count = math.prod(self.shape[:-1]) if self.shape[1:] else self.shape[0]
        if self.half is not None:
            return torch.arange(2 * count).view(-1, 2, self.shape[-2])[:, self.half].flatten()
        if self.regrouping is None:
            return slice(count)
        shape, first, second = self.regrouping
        return torch.arange(self.shape[0]).reshape(shape).transpose(first, second).flatten()

    def _by_row(self, values: Tensor) -> Tensor:
        return values.flatten(0, 1) if len(self.shape) == 3 else values

    def stored(self, parameter: Tensor) -> Tensor:
        values = self._by_row(parameter.detach().cpu())[self.rows()].reshape(self.shape)
        return values.float() + self.offset if self.offset else values

    def restore(self, stored: Tensor, parameter: Tensor) -> None:
        """Write the file's values into their rows."""
        self._by_row(parameter)[self.rows()] = self._by_row(stored - self.offset if self.offset else stored)

    def entry(self, kind: BlockType | None) -> Entry:
        name, width = ("F32", 4) if self.is_float32 else ("F16", 2)
        plain = Entry(self.name, self.shape, name, width * math.prod(self.shape))
        return plain.typed_as(kind) if kind else plain


def _mlp_slots(parameter: str, shape: tuple[int, ...]) -> list[Slot] | None:
    """Those of experts, and of an MLP whose one input matrix the architecture takes as two."""
    if (match := _MLP_PARAMETER.fullmatch(parameter)) is None:
        return None
    prefix, suffix = f"blk.{match[1]}.ffn_", {"experts": "_exps", "shared_expert": "_shexp", "shared_mlp": ""}[match[2]]
    if match[3] not in ("gate_up_proj", "input_linear"):
        return [Slot(f"{prefix}{_NAMES[match[3]].removeprefix('ffn_')}{suffix}.weight", parameter, shape)]
    halved = (*shape[:-2], shape[-2] // 2, shape[-1])
    return [Slot(f"{prefix}{name}{suffix}.weight", parameter, halved, half=i) for i, name in enumerate(("gate", "up"))]


def _slot(parameter: str, shape: tuple[int, ...], numbers: Hyperparameters, vocabulary: int) -> Slot:
    architecture, match = (
        ARCHITECTURES[numbers.family],
        _PARAMETER.fullmatch(parameter.replace(".sinks", ".sinks.weight")),
    )
    if match is None or match[2] not in _NAMES:
        raise refusal(architecture, f"the parameter {parameter}")
    layer, module, part = match.groups()
    after_attention = module == "post_attention_layernorm" and numbers.family in _NORM_AFTER_ATTENTION
    name = "post_attention_norm" if after_attention else _NAMES[module]
    regrouping = None
    if architecture.interleaved and name in ("attn_q", "attn_k"):
        regrouping = (-1, 2, numbers.head_dim // 2), 1, 2
    elif module == "query_key_value":
        regrouping = (-1, 3, numbers.head_dim), 0, 1
    elif name in ("token_embd", "output"):
        shape = (vocabulary, *shape[1:])
    prefix = "" if layer is None else f"blk.{layer}."
    return Slot(
        f"{prefix}{name}.{part}", parameter, shape, regrouping, architecture.norm_offset * name.endswith("norm")
    )


def slots_of(model: Model, numbers: Hyperparameters, vocabulary: int) -> list[Slot]:
    slots = []
    for name, values in model.named_parameters():
        slots += _mlp_slots(name, tuple(values.shape)) or [_slot(name, tuple(values.shape), numbers, vocabulary)]
    if numbers.tied and ARCHITECTURES[numbers.family].output_layer == "required":
        slots += [replace(slot, name=OUTPUT) for slot in slots if slot.name == EMBEDDING]
    return slots
