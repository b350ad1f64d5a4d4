"""Opening a model in whichever form it is published: plain, as an adapter, in FP8 or MXFP4, or pickled."""

import os
from typing import Any

import torch

from headshear.checkpoints import adapters, encodings
from headshear.checkpoints.configs import load_config, located
from headshear.checkpoints.contents import ADAPTER, Ignored, ignoring, quantization, require_one_model
from headshear.checkpoints.json_files import read_json_object
from headshear.checkpoints.loading import load_model
from headshear.checkpoints.origin import Origin
from headshear.checkpoints.tokenizer_files import load_tokenizer
from headshear.models import Model, Tokenizer
from headshear.system import InputError


def _whole(origin: Origin, ignored: Ignored) -> tuple[Any, Origin]:
    if (path := origin.at_hand("config.json")) is None:
        return load_config(origin)
    method = (quantization(origin, values := read_json_object(path)) or (None, None))[1]
    if method not in encodings.DEQUANTISED and (method or not encodings.is_pickled(origin)):
        return load_config(origin, ignored=ignored)
    found = load_config((encodings.dequantised if method else encodings.unpickled)(origin, values), ignored=ignoring())
    require_one_model(origin, values, ignored)
    return found


def open_checkpoint(
    name: str | os.PathLike[str], revision: str | None = None, ignored: Ignored = frozenset()
) -> tuple[Any, Origin]:
    """A supported model's config, and its origin with the revision resolved to a commit."""
    origin = located(name, revision)
    if origin.at_hand("config.json") or not (adapter := origin.pinned(ADAPTER)).at_hand(ADAPTER):
        return _whole(origin, ignored)
    base, at = adapters.base_of(adapter)
    try:
        config, found = _whole(located(base, at), ignored)
    except InputError as error:
        raise InputError(
            f"{name} is an adapter for {base}, which cannot be used: {error.message} "
            f"To name another base, set base_model_name_or_path in {ADAPTER}.",
            "model",
        ) from None
    return load_config(adapters.merged(adapter.absolute(), config, found.absolute()), ignored=ignoring())


def load(
    name: str | os.PathLike[str],
    *,
    revision: str | None = None,
    device: str = "auto",
    dtype: str | torch.dtype = "auto",
    device_map: Any = None,
    trust_remote_code: bool = False,
    ignore_adapter: bool = False,
    ignore_model_code: bool = False,
) -> tuple[Model, Tokenizer]:
    """Load a stock or edited model and its tokenizer, from a folder or the Hub.

    `dtype` "auto" keeps that of the stored tensors. `device_map` is transformers' own, and replaces `device`.
    An adapter is merged into its base, and FP8 or MXFP4 weights are dequantised.
    A checkpoint's model code never runs; `trust_remote_code` allows its tokenizer's. One with an adapter beside its
    weights, or model code of its own, is refused unless the last two say to load the weights in the stock class.
    """
    config, origin = open_checkpoint(name, revision, ignoring(ignore_adapter, ignore_model_code))
    tokenizer = load_tokenizer(origin, config, trust_remote_code)
    return load_model(origin, config, device, str(dtype).removeprefix("torch."), device_map), tokenizer
