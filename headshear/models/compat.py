"""Every private or shifting name of another library that headshear relies on, outside the checkpoints' own code.

Each is looked up when it is used, so a rename upstream breaks one feature and says which.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.utils import logging

from headshear.system import RunError, first_line

# Where a config notes the name that it was loaded by.
NAME_KEY = "_name_or_path"
# What a generation config notes about its own making.
GENERATION_NOTES = ("transformers_version", "_from_model_config", "_commit_hash")


@contextmanager
def _needed_for(feature: str) -> Iterator[None]:
    try:
        yield
    except (ImportError, AttributeError, TypeError) as error:
        raise RunError(
            f"{feature} does not work with transformers {transformers.__version__} and torch {torch.__version__} "
            f"({first_line(error)}). Upgrade headshear, or install an earlier release of those."
        ) from error


@contextmanager
def without_bars() -> Iterator[None]:
    """Hides transformers' progress bars. Its plain switch would also turn off the Hub's download bars, for good."""
    earlier = logging.set_tqdm_hook(lambda make, args, options: make(*args, **options | {"disable": True}))
    try:
        yield
    finally:
        logging.set_tqdm_hook(earlier)


def model_from_config(kind: Any, config: Any, **options: Any) -> Any:
    with _needed_for("Building a model from its config"):
        return kind._from_config(config, **options)


def from_fp8(weight: Tensor, scales: Tensor, block: list[int] | None, dtype: torch.dtype) -> Tensor:
    """transformers takes the blocks' size from the shapes, so a last block that is not full is filled first."""
    rows, columns = weight.shape[-2:]
    if block and scales.ndim > 1 and weight.is_floating_point() and (rows % block[0] or columns % block[1]):
        weight = torch.nn.functional.pad(weight.float(), (0, -columns % block[1], 0, -rows % block[0]))
        return from_fp8(weight, scales, None, dtype)[..., :rows, :columns]
    with _needed_for("Reading FP8 weights"):
        from transformers.integrations.finegrained_fp8 import Fp8Dequantize

        given = {"weight": weight, "weight_scale_inv": scales}
        return Fp8Dequantize(None).convert(given, full_layer_name="weight")["weight"].to(dtype)


def from_mxfp4(blocks: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    with _needed_for("Reading MXFP4 weights"):
        from transformers.integrations.mxfp4 import convert_moe_packed_tensors

        return convert_moe_packed_tensors(blocks, scales, dtype=dtype).cpu()


def attention_implementation(config: Any) -> str | None:
    with _needed_for("Reading a model's attention function"):
        return config._attn_implementation


def set_attention_implementation(config: Any, name: str | None) -> None:
    attention_implementation(config)
    config._attn_implementation = name


def enable_activation_checkpointing(model: Any, options: dict[str, Any]) -> None:
    with _needed_for("Recovery"):
        (getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable)(options)


def replace_pre_hooks(module: Any, replacement: Callable[[Any], Any]) -> None:
    with _needed_for("Editing a model that was loaded with trust_remote_code"):
        module._forward_pre_hooks.update({key: replacement(hook) for key, hook in module._forward_pre_hooks.items()})


def load_tensors(model: Any, groups: Iterable[dict[str, Tensor]]) -> Iterator[tuple[set[str], set[Any], set[str]]]:
    """Make each group's tensors the model's parameters, renamed and fused as transformers would.

    Yields the missing, the mismatched and the unexpected keys after each group.
    """
    with _needed_for("Streaming"):
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import convert_and_load_state_dict_in_model as load
        from transformers.modeling_utils import LoadStateDictConfig

        settings = LoadStateDictConfig(dtype=model.dtype, weight_mapping=get_model_conversion_mapping(model))
        for group in groups:
            with without_bars():
                info = load(model, group, settings)[0]
            known = model._keys_to_ignore_on_load_unexpected or ()
            unexpected = {key for key in info.unexpected_keys if not any(re.search(rule, key) for rule in known)}
            yield info.missing_keys, info.mismatched_keys, unexpected
        # It now lists only the renames of the last group. Without it, saving uses the family's own.
        del model._weight_conversions


def as_stored(model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """The model's tensors under the names, and in the pieces, that its files have."""
    with _needed_for("Streaming"):
        from transformers.core_model_loading import revert_weight_conversion

        return revert_weight_conversion(model, tensors)
