"""Budgets that are not sizes: the best file that runs in some memory, and the smallest within some loss."""

import math
from collections.abc import Sequence

from torch import Tensor

from headshear.admission.edits import obstacle
from headshear.calibration.sequences import held_mask
from headshear.compress.kv_windows.by_head import HeadChoices
from headshear.compress.quantize.result import QuantizedModel
from headshear.compress.quantize.stage import Quantizing
from headshear.compress.quantize.storage import Storage, Types
from headshear.execution.logits import Predictions, mean_divergence, predict
from headshear.models import Model, Plan, attention_layers, installed
from headshear.system import Compute, InputError, log, shown_size

_MOST_TRIES = 12
# The search ends once a file that is smaller by no more than this has missed the limit.
_NARROWEST_BRACKET = 0.045
_AIM = 0.97


def _divergence(model: Model, plan: Plan, originals: Sequence[Predictions], compute: Compute) -> float:
    """On whichever of the texts loses most."""
    with installed(model, plan):
        return max(mean_divergence(model, own, compute) for own in originals)


def _held_out(stage: Quantizing) -> Tensor:
    tokens = stage.sequences.tokens
    return tokens[held] if (held := held_mask(*tokens.shape)).any() else tokens


def memory_of(model: Model, storage: Storage, types: Types, context: int, cache_bits: int) -> int:
    return sum(storage.container.memory(model, types, context, cache_bits).values())


def _types_in_memory(stage: Quantizing, memory: int, context: int, cache_bits: int) -> Types | None:
    model, storage = stage.model, stage.storage
    best, low = storage.smallest_types(model), storage.least_bytes(model)
    if (spare := memory - memory_of(model, storage, best, context, cache_bits)) < 0:
        return None
    high = storage.container.file_bytes(model, {}) + 1
    for _ in range(_MOST_TRIES):
        size = min(low + spare, high - 1)
        left = memory - memory_of(model, storage, types := stage.types(size), context, cache_bits)
        if left >= 0:
            best, low, spare = types, size, left
        else:
            high, spare = size, (size - low) // 2
        if not best or spare < memory / 2000:
            break
    return best


def _cost_of_small_cache(stage: Quantizing, context: int) -> float:
    """Infinite where it cannot be measured, so that it is taken only if nothing else fits."""
    model, compute = stage.model, stage.sequences.compute
    if obstacle(model, "window"):
        return math.inf
    layers = (layer for layer in attention_layers(model) if layer.heads.own_keys)
    heads = {layer.index: [*range(layer.heads.kv_heads)] for layer in layers}
    plan = HeadChoices(model, heads, context, 0, 8).by_hand(None)
    return _divergence(model, plan, [predict(model, _held_out(stage), compute, phase="Checking")], compute)


def best_in_memory(stage: Quantizing, memory: int, context: int) -> tuple[Types, int]:
    """The types, and the bits of the KV cache. Some file must fit."""
    fitting = {bits: _types_in_memory(stage, memory, context, bits) for bits in stage.storage.container.cache_bits}
    choices = {bits: types for bits, types in fitting.items() if types is not None}
    losses = {bits: stage.quantizer.predicted_kl(types) for bits, types in choices.items()}
    if losses.get(8, math.inf) < losses.get(16, -math.inf):
        losses[8] += _cost_of_small_cache(stage, context)
        log.info("Predicted KL: %.2g with a 16-bit KV cache, and %.2g with an 8-bit one.", losses[16], losses[8])
    bits = min(losses, key=lambda own: (losses[own], -own))
    return choices[bits], bits


def _size_predicted_for(stage: Quantizing, divergence: float, low: int, high: int) -> int:
    while high - low > 1 + low // 500:
        size = (low + high) // 2
        is_within = stage.quantizer.predicted_kl(stage.types(size, roughly=True)) <= divergence
        low, high = (low, size) if is_within else (size, high)
    return high


def smallest_within(stage: Quantizing, limit: float, unseen: Sequence[Tensor]) -> QuantizedModel:
    """Each guess is rounded and measured, on the held-out sequences and on the `unseen` ones."""
    model, compute, storage = stage.model, stage.sequences.compute, stage.storage
    originals = [predict(model, own, compute, phase="Recording the original") for own in (_held_out(stage), *unseen)]
    floor, high = storage.least_bytes(model), storage.container.file_bytes(model, {})
    best, missed, ratio, tries = None, floor - 1, 1.0, list[dict[str, float]]()
    while not tries or (len(tries) < _MOST_TRIES and missed < (1 - _NARROWEST_BRACKET) * high):
        size = _size_predicted_for(stage, _AIM * limit / ratio, missed, high)
        # A guess right beside a size that has been tried would tell little.
        size = max(size, int(missed * 1.01)) if missed >= floor else size
        size = max(min(size, int((1.002 - _NARROWEST_BRACKET) * high)), missed + 1)
        quantized = stage.rounded(stage.types(size))
        found = _divergence(model, quantized.expanded(), originals, compute)
        log.info("At %s the held-out KL is %.3g.", shown_size(quantized.file_bytes), found)
        tries.append({"file_bytes": quantized.file_bytes, "held_out_kl": found})
        ratio = max(found, 1e-12) / max(stage.quantizer.predicted_kl(stage.types(size, roughly=True)), 1e-12)
        if found > limit:
            missed = size
        else:
            best, high = quantized, quantized.file_bytes
            best.findings["confirmed_kl"] = found
    if best is None:
        raise InputError(
            f"no rounded file stayed within {limit}. The largest tried, of {shown_size(tries[-1]['file_bytes'])}, "
            f"loses {tries[-1]['held_out_kl']:.2g}. Allow more.",
            "max_kl",
        )
    best.findings["probes"] = tries
    return best
