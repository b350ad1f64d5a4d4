"""Loading and writing a model whose weights stay in their files, so that it may be larger than memory."""

import copy
import os
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import Tensor
from transformers import GenerationConfig

from headshear.checkpoints.contents import require_all_used
from headshear.checkpoints.origin import Origin
from headshear.checkpoints.weight_files import write_shards
from headshear.models import Model
from headshear.models.changes.skeletons import class_for
from headshear.models.compat import as_stored, load_tensors, model_from_config
from headshear.models.description import decoder_of, stack_of
from headshear.runtime.modeling_headshear import require_whole
from headshear.system import InputError
from headshear.system.disk_cache.mapped import map_tensors, spill_weights

# A shard is resident while it is written. A larger layer or embedding table gets one of its own.
SHARD_BYTES = 2**28
_LAYER = re.compile(r"^(.*?(?:^|\.)(?:layers|h|blocks)\.\d+)\.")


def _by_layer(tensors: dict[str, Tensor]) -> list[dict[str, Tensor]]:
    """Each layer's tensors together, since transformers fuses some of them, and every other tensor alone."""
    groups: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        groups[found[1] if (found := _LAYER.search(name)) else name][name] = tensor
    return list(groups.values())


def _fill(model: Any, tensors: dict[str, Tensor], origin: Origin) -> None:
    """Make the model's parameters the mapped tensors, under the renames and fusions that transformers applies."""
    missing, mismatched, unused = set(model.state_dict()), set(), set()
    for still_missing, misshapen, unexpected in load_tensors(model, _by_layer(tensors)):
        missing &= still_missing
        mismatched |= misshapen
        unused |= unexpected
        # Fused or converted tensors were made in memory.
        spill_weights(model)
    model.tie_weights(missing_keys=missing)
    require_whole(origin.location, {"missing_keys": missing, "mismatched_keys": mismatched})
    require_all_used(origin, model.config, unused)


def load_streamed(origin: Origin, config: Any, files: list[Path], device: torch.device) -> Model:
    if os.name != "posix":
        raise InputError("it needs Linux or macOS. Pass --no-stream, or use WSL.", "stream")
    tensors = {name: tensor for file in files for name, tensor in map_tensors(file, writable=False).items()}
    # Buffers such as RoPE's frequencies are in no file, so they are built for real.
    with init_empty_weights(include_buffers=False):
        model = model_from_config(class_for(config), copy.deepcopy(config), dtype=config.dtype).eval()
    _fill(model, tensors, origin)
    if origin.at_hand("generation_config.json"):
        model.generation_config = GenerationConfig.from_pretrained(origin.folder)
    return streamed_to(model, device)


def streamed_to(model: Model, device: torch.device) -> Model:
    """On a GPU the embeddings and the head are resident, and each layer visits it when `devices.cast` asks."""
    layers = stack_of(model)
    streamed = [model, *layers]
    if device.type == "cpu":
        streamed += [model.get_input_embeddings(), model.get_output_embeddings()]
    else:
        for part in (*decoder_of(model).children(), model.get_output_embeddings()):
            if part is not layers:
                part.to(device)
    for module in streamed:
        module.streams_to = device
    return model


def _shards(model: Model, tensors: dict[str, Tensor]) -> list[dict[str, Tensor]]:
    if model.get_output_embeddings().weight is model.get_input_embeddings().weight:
        head = next(name for name, module in model.named_modules() if module is model.get_output_embeddings())
        tensors = {name: tensor for name, tensor in tensors.items() if name != f"{head}.weight"}
    shards: list[dict[str, Tensor]] = []
    for group in _by_layer(tensors):
        if not shards or sum(tensor.nbytes for tensor in (shards[-1] | group).values()) > SHARD_BYTES:
            shards.append({})
        shards[-1] |= group
    return shards


def write_streamed(model: Model, weights: dict[str, Tensor], folder: Path) -> None:
    write_shards(_shards(model, weights), lambda shard: as_stored(model, shard), folder)
