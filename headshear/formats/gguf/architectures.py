"""What each of llama.cpp's architectures computes, and so which models it would get wrong."""

import math
from dataclasses import dataclass, replace
from typing import Literal

from headshear.formats.gguf.hyperparameters import MULTIPLIERS, Hyperparameters, has_like_layers, hyperparameters
from headshear.models import (
    MLP,
    Model,
    all_experts,
    attention_layers,
    dimensions,
    family_name,
    layer_settings,
    text_config,
)
from headshear.models.changes.settings import settings_in
from headshear.system import InputError

# llama.cpp has one GELU, the tanh approximation, which is within 0.0005 of the others.
_ACTIVATIONS = {"silu": ("silu", "swish"), "gelu": ("gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh")}


@dataclass(frozen=True)
class Architecture:
    name: str
    needs_template: bool = False
    activation: str = "silu"
    # The same architecture with an MLP width for each layer.
    uneven: str | None = None
    # RoPE turns neighbouring channels, where transformers turns channel i with channel i + pairs.
    interleaved: bool = False
    partial_rope: bool = False
    # Factors on RoPE's frequencies: one table, or a short and a long one.
    rope_tables: tuple[Literal["one", "two"], ...] = ()
    # The heads together may be wider or narrower than the residual stream.
    free_head_dim: bool = True
    # Whether it takes attention biases, that of the output projection among them.
    attention_bias: tuple[bool, ...] = (False,)
    output_layer: Literal["optional", "required", "tied"] = "optional"
    # Norm weights are stored with this added.
    norm_offset: float = 0.0
    # The last of every so many layers sees the whole context, and the rest slide, unless the file says otherwise.
    window_period: int | None = None
    # Or the file says of each layer whether it slides.
    lists_windows: bool = False
    # With this many layers it takes the model for the 27B one, whose scores are scaled by the residual width.
    largest_layers: int | None = None
    # In a mixture of experts, whether the chosen experts' weights are scaled to sum to 1.
    normalises_experts: bool | None = None

    def score_divisor(self, numbers: Hyperparameters) -> int:
        return numbers.hidden // numbers.heads if len(numbers.windows) == self.largest_layers else numbers.head_dim


_LLAMA = Architecture(
    "llama", uneven="deci", interleaved=True, rope_tables=("one", "two"), attention_bias=(False, True)
)
_GRANITE = Architecture("granite", interleaved=True, attention_bias=(False, True))
ARCHITECTURES = {
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "qwen2": Architecture("qwen2", free_head_dim=False),
    "qwen3": Architecture("qwen3"),
    "gpt_neox": Architecture(
        "gptneox", activation="gelu", partial_rope=True, attention_bias=(True,), output_layer="required"
    ),
    "gemma": Architecture("gemma", True, "gelu", output_layer="tied", norm_offset=1.0),
    "gemma2": Architecture(
        "gemma2", True, "gelu", output_layer="tied", norm_offset=1.0, window_period=2, largest_layers=46
    ),
    "gemma3_text": Architecture("gemma3", True, "gelu", norm_offset=1.0, window_period=6, largest_layers=62),
    "phi3": Architecture("phi3", True, partial_rope=True, rope_tables=("two",), free_head_dim=False),
    "olmo2": Architecture("olmo2", True, free_head_dim=False, output_layer="required"),
    "granite": _GRANITE,
    "granitemoehybrid": _GRANITE,
    "granite_swa": replace(_GRANITE, name="granite_swa", rope_tables=("one", "two"), lists_windows=True),
    "mixtral": replace(_LLAMA, uneven=None, normalises_experts=True),
    "qwen2_moe": Architecture("qwen2moe", free_head_dim=False, output_layer="required", normalises_experts=False),
    "qwen3_moe": Architecture("qwen3moe", normalises_experts=True),
    "olmoe": Architecture("olmoe", free_head_dim=False, output_layer="required", normalises_experts=False),
}
_WITHOUT_WINDOWS = (
    "llama",
    "deci",
    "mistral3",
    "phi3",
    "phimoe",
    "qwen2",
    "qwen2moe",
    "qwen3",
    "qwen3moe",
    "starcoder2",
)
# Granite's multipliers, by the keys of its config.
SCALES = dict(zip(MULTIPLIERS, ("embedding_scale", "residual_scale", "attention.scale", "logit_scale"), strict=True))


def architecture_name(numbers: Hyperparameters) -> str:
    architecture = ARCHITECTURES[numbers.family]
    return architecture.uneven if architecture.uneven and len(set(numbers.mlp_widths)) > 1 else architecture.name


def shortened_context(model: Model, architecture: str) -> int | None:
    """A graph that ignores windows is right only for as long as none is full."""
    windows = [window for layer in attention_layers(model) if (window := layer.heads.window)]
    is_short = min(windows, default=math.inf) < dimensions(model).context
    return min(windows) if is_short and architecture in _WITHOUT_WINDOWS else None


def periodic_windows(window: int | None, period: int, layers: int) -> tuple[int | None, ...]:
    return tuple(window if period == 0 or (index + 1) % period else None for index in range(layers))


def window_period(numbers: Hyperparameters) -> int | None:
    """The period that gives the model's sliding layers, if one does."""
    window, layers = next(filter(None, numbers.windows), None), len(numbers.windows)
    periods = (1, ARCHITECTURES[numbers.family].window_period or 1, *range(2, layers + 2))
    return next((period for period in periods if periodic_windows(window, period, layers) == numbers.windows), None)


def _obstacle(numbers: Hyperparameters, architecture: Architecture) -> str | None:
    if len(set(numbers.mlp_widths)) > 1 and not architecture.uneven:
        return "MLP widths that differ by layer (the setting mlp). Prune all the layers to one width"
    if numbers.activation not in _ACTIVATIONS[architecture.activation]:
        return f"the activation {numbers.activation!r}: it always computes {architecture.activation}"
    if (numbers.mixture and numbers.mixture.normalised) != architecture.normalises_experts:
        return f"norm_topk_prob: {not architecture.normalises_experts}"
    if numbers.clips_qkv:
        return "clip_qkv"
    if architecture.name == "olmoe" and numbers.kv_heads != numbers.heads:
        return "fewer key-value heads than heads"
    if architecture.window_period and window_period(numbers) is None:
        return "sliding windows in layers that follow no period"
    if not architecture.free_head_dim and numbers.heads * numbers.head_dim != numbers.hidden:
        return f"a head_dim of {numbers.head_dim}: it takes hidden_size / num_attention_heads"
    if not architecture.partial_rope and 2 * len(numbers.rope.factors) != numbers.head_dim:
        return "a partial_rotary_factor: it rotates whole heads"
    if numbers.attention_bias not in architecture.attention_bias:
        return f"attention_bias: {numbers.attention_bias}"
    if architecture.output_layer == "tied" and not numbers.tied:
        return "an output layer that is not tied to the embedding"
    if numbers.score_divisor not in (None, architecture.score_divisor(numbers)):
        return f"a query_pre_attn_scalar of {numbers.score_divisor}: it takes {architecture.score_divisor(numbers)}"
    if architecture.name == "gemma2" and not (numbers.score_cap and numbers.logit_cap):
        return "a model without attn_logit_softcapping or final_logit_softcapping: it always applies both"
    if architecture.name == "gemma3" and numbers.score_cap:
        return "attn_logit_softcapping"
    return None if numbers.causal else "use_bidirectional_attention"


def refusal(architecture: Architecture, obstacle: str) -> InputError:
    return InputError(
        f"llama.cpp's {architecture.name} architecture cannot hold {obstacle}. Or use another format.", "format"
    )


def is_in_table(model: Model) -> bool:
    if (architecture := ARCHITECTURES.get(family_name(model))) is None or not has_like_layers(model):
        return False
    return bool(all_experts(model)) == (architecture.normalises_experts is not None)


def require_no_settings(model: Model, allowed: tuple[str, ...] = ()) -> None:
    if others := [setting for setting in settings_in(layer_settings(model)) if setting.key not in allowed]:
        names = ", ".join(f"{setting.key} ({setting.label})" for setting in others)
        raise InputError(
            f"llama.cpp cannot hold these layer settings: {names}. Leave out the edits that make them, "
            "or use another format.",
            "format",
        )


def held_hyperparameters(model: Model) -> Hyperparameters:
    """Those of a model in the table, unless llama.cpp would compute something else from them."""
    require_no_settings(model, (MLP,))
    numbers = hyperparameters(model)
    if {*(getattr(text_config(model), "layer_rope_theta", None) or ())} - {numbers.rope.base}:
        raise refusal(ARCHITECTURES[numbers.family], "a RoPE base for each layer")
    if obstacle := _obstacle(numbers, architecture := ARCHITECTURES[numbers.family]):
        raise refusal(architecture, obstacle)
    return numbers
