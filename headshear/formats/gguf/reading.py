"""Any GGUF file of a supported family as a transformers model, for scoring.

transformers' own `gguf_file=` knows neither gptneox nor olmo2, nor tables of RoPE factors.
"""

import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights

from headshear.checkpoints.streaming import streamed_to
from headshear.formats.base import NeedsOriginal
from headshear.formats.gguf.architectures import ARCHITECTURES, SCALES, Architecture, periodic_windows
from headshear.formats.gguf.converter import WAY_TO_IT
from headshear.formats.gguf.files import ARCHITECTURE, GgufFile, read_file
from headshear.formats.gguf.fusions import Source, sources_in
from headshear.formats.gguf.hyperparameters import Hyperparameters, Mixture, Rope, config_for
from headshear.formats.gguf.rope import TABLES, read_rope
from headshear.formats.gguf.special_tokens import STOPS
from headshear.formats.gguf.tensors import EMBEDDING, OUTPUT, Slot, slots_of
from headshear.formats.gguf.vocabulary_reading import tokenizer_from
from headshear.models import Model, Tokenizer
from headshear.models.changes.skeletons import class_for, skeleton
from headshear.models.compat import model_from_config
from headshear.system import InputError, first_line
from headshear.system.devices import pick_device
from headshear.system.disk_cache.mapped import release, spilled

# By the architecture's name, and whether it has experts. A mistral is a llama, once it has no window.
_FAMILIES = {
    (name, architecture.normalises_experts is not None): family
    for family, architecture in reversed(ARCHITECTURES.items())
    for name in (architecture.name, architecture.uneven)
    if name
}
_MAX_HEAD_DIM = 2**14


@contextmanager
def _refusing(path: Path, kind: type[InputError] = InputError) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # Config validators and tokenizers raise several unrelated types.
        way_out = f"Name the model that it was made from as --baseline. {WAY_TO_IT}"
        raise kind(f"{path} cannot be read as a model on its own: {first_line(error)}. {way_out}") from None


class _ArchitectureFields:
    """The metadata under the architecture's name."""

    def __init__(self, file: GgufFile) -> None:
        self.file, self.prefix = file, f"{file.get(ARCHITECTURE)}."

    def get(self, key: str, default: Any = None) -> Any:
        return self.file.get(self.prefix + key, default)

    def positive(self, key: str, default: Any = None, kind: type = int) -> Any:
        value = self.get(key, default)
        if isinstance(value, list) and len(set(value)) == 1:
            value = value[0]
        if not isinstance(value, kind) or not 0 < value < math.inf:  # type: ignore[operator]
            raise InputError(f"its {self.prefix}{key} is {str(value)[:80]}, where one positive number is needed")
        return value


def _windows(fields: _ArchitectureFields, architecture: Architecture, layers: int) -> tuple[int | None, ...]:
    window = fields.get("attention.sliding_window", 4096 if architecture.name == "gemma2" else 0)
    if architecture.name == "olmo2" and window:
        raise InputError("it is an OLMo 3, with sliding windows")
    # The other architectures ignore a window.
    if not (window and (architecture.window_period or architecture.lists_windows)):
        return (None,) * layers
    pattern = fields.get("attention.sliding_window_pattern", architecture.window_period)
    if isinstance(pattern, list):
        return tuple(window if slides else None for slides in pattern)
    return periodic_windows(window, pattern, layers)


def _mixture(fields: _ArchitectureFields, architecture: Architecture) -> Mixture | None:
    if architecture.normalises_experts is None:
        return None
    # Older files give no widths but their tensors'.
    shapes = [fields.file.entries.get(f"blk.0.ffn_down_{kind}.weight") for kind in ("exps", "shexp")]
    if shapes[0] is None:
        raise InputError("it has no blk.0.ffn_down_exps.weight")
    width, shared = (entry.shape[-1] if entry else 0 for entry in shapes)
    count, chosen = map(fields.positive, ("expert_count", "expert_used_count"))
    return Mixture(count, chosen, width, architecture.normalises_experts, shared)


def _multipliers(fields: _ArchitectureFields, head_dim: int) -> dict[str, float]:
    """llama.cpp takes a missing one, and zero, for none."""
    if not (fields.get("rope.scaling.finetuned", True) and all(fields.get("attention.rope_pattern", ()))):
        raise InputError("its attention has no RoPE")
    usual = dict.fromkeys(SCALES, 1.0) | {"attention_multiplier": head_dim**-0.5}
    return {key: float(fields.get(name) or usual[key]) for key, name in SCALES.items()}


def _hyperparameters(file: GgufFile) -> Hyperparameters:
    fields, name, names = (
        _ArchitectureFields(file),
        str(file.get(ARCHITECTURE)),
        sorted({name for name, _ in _FAMILIES}),
    )
    if name not in names:
        raise InputError(f"its architecture is {file.get(ARCHITECTURE)!r}, and not one of {', '.join(names)}")
    if (family := _FAMILIES.get((name, bool(fields.get("expert_count"))))) is None:
        raise InputError("it is a mixture of experts" if fields.get("expert_count") else "it has no expert_count")
    architecture = ARCHITECTURES[family]
    if not fields.get("attention.causal", True):
        raise InputError("its attention is not causal")
    if EMBEDDING not in file.entries:
        raise InputError(f"it has no {EMBEDDING}")
    layers, hidden, heads = map(fields.positive, ("block_count", "embedding_length", "attention.head_count"))
    head_dim, widths = fields.positive("attention.key_length", hidden // heads), fields.get("feed_forward_length")
    if layers > len(file.entries) or head_dim > _MAX_HEAD_DIM:
        raise InputError(f"its tensors cannot be those of {layers} layers with heads of {head_dim} channels")
    if mixture := _mixture(fields, architecture):
        widths = [mixture.width] * layers
    widths = widths if isinstance(widths, list) else [fields.positive("feed_forward_length")] * layers
    if len(widths) != layers or min(widths) <= 0:
        raise InputError("some of its layers have no MLP")
    tables = {name: tuple(file.values(name).tolist()) for name in TABLES if name in file.entries}
    rope = read_rope(fields.get, tables, head_dim)
    sliding_rope = Rope("default", fields.get("rope.freq_base_swa", 10000.0), (1.0,) * len(rope.factors))
    epsilon = "attention.layer_norm_epsilon" if architecture.name == "gptneox" else "attention.layer_norm_rms_epsilon"
    biased = {name.split(".")[-2] for name in file.entries if name.endswith(".bias")}
    numbers = Hyperparameters(
        family=family,
        vocabulary=file.entries[EMBEDDING].shape[0],
        context=fields.positive("context_length"),
        hidden=hidden,
        heads=heads,
        kv_heads=fields.positive("attention.head_count_kv", heads),
        head_dim=head_dim,
        mlp_widths=tuple(widths),
        windows=_windows(fields, architecture, layers),
        norm_epsilon=fields.positive(epsilon, kind=float),
        tied=OUTPUT not in file.entries and architecture.output_layer != "required",
        # Phi-3's config takes a scale only as a table.
        rope=replace(rope, kind="longrope") if family == "phi3" and rope.kind == "linear" else rope,
        sliding_rope=sliding_rope if architecture.name == "gemma3" else None,
        score_cap=fields.get("attn_logit_softcapping", 50.0) if architecture.name == "gemma2" else None,
        logit_cap=fields.get("final_logit_softcapping", 30.0 if architecture.name == "gemma2" else None) or None,
        parallel_residual=bool(fields.get("use_parallel_residual")),
        attention_bias=any(name.startswith("attn_") for name in biased),
        mlp_bias=any(name.startswith("ffn_") for name in biased),
        mixture=mixture,
        multipliers=_multipliers(fields, head_dim) if architecture.name.startswith("granite") else {},
    )
    return replace(numbers, score_divisor=architecture.score_divisor(numbers))


def _token_ids(file: GgufFile, vocabulary: int) -> dict[str, Any]:
    def held(*keys: str) -> list[int]:
        return [index for index in dict.fromkeys(map(file.get, keys)) if index in range(vocabulary)]

    bos, pad = (held(f"tokenizer.ggml.{role}_token_id") for role in ("bos", "padding"))
    found = {"bos_token_id": bos, "pad_token_id": pad, "eos_token_id": held(*STOPS)}
    return {key: ids if ids[1:] else next(iter(ids), None) for key, ids in found.items()}


def _open(path: Path) -> tuple[GgufFile, Any, list[Slot], dict[str, Source]]:
    """The file, its config, the slots of that config's model, and where the file has their values."""
    file = read_file(path)
    with _refusing(path, NeedsOriginal):
        numbers = _hyperparameters(file)
        config = config_for(numbers, _token_ids(file, numbers.vocabulary))
        slots = slots_of(skeleton(config), numbers, numbers.vocabulary)
        sources = sources_in(file, {slot.name: slot.shape for slot in slots})
        if extra := file.entries.keys() - {name for source in sources.values() for name in source.names} - {*TABLES}:
            raise InputError(f"a {numbers.family} model has no place for its {min(extra)}")
        for slot in slots:
            # llama.cpp takes each bias on its own, where a config switches on several.
            if slot.name not in sources and not (slot.name.endswith(".bias") and numbers.family != "gpt_neox"):
                raise InputError(f"it has no {slot.name}")
            if (entry := file.entries.get(slot.name)) and entry.shape != slot.shape:
                raise InputError(f"its {slot.name} has the shape {list(entry.shape)}, and not {list(slot.shape)}")
    return file, config, slots, sources


def read_config(path: Path) -> Any:
    return _open(path)[1]


def read_model(path: Path, device: str | torch.device = "auto", stream: bool = False) -> Model:
    """Dense, in float32, with exactly the values that the blocks stand for. With `stream` those wait in files."""
    (file, config, slots, sources), target = _open(path), pick_device(str(device))
    with init_empty_weights(include_buffers=False):
        model = model_from_config(class_for(config), config, dtype=torch.float32)
    for name, own in itertools.groupby(slots, key=lambda slot: slot.parameter):
        values = torch.zeros(model.get_parameter(name).shape)
        for slot in (slot for slot in own if slot.name in sources):
            with _refusing(path):
                slot.restore(sources[slot.name].values(file), values)
        owner, _, attribute = name.rpartition(".")
        setattr(
            model.get_submodule(owner), attribute, torch.nn.Parameter(spilled(values) if stream else values.to(target))
        )
        release()
    if OUTPUT not in file.entries:
        model.get_output_embeddings().weight = model.get_input_embeddings().weight
    return streamed_to(model.eval(), target) if stream else model.to(target).eval()


def read_tokenizer(path: Path) -> Tokenizer:
    file = read_file(path)
    with _refusing(path):
        return tokenizer_from(file)


def tensor_types(path: Path) -> dict[str, str]:
    """Such as Q4_K or F32, for each matrix. They go by the file's own names where no model of it is known."""
    try:
        file, _, slots, sources = _open(path)
    except NeedsOriginal:
        return {name: entry.type_name for name, entry in read_file(path).entries.items() if entry.shape[1:]}
    held = (slot for slot in slots if slot.name in sources and slot.shape[1:])
    return {slot.parameter: file.entries[sources[slot.name].names[0]].type_name for slot in held}
