"""A peft adapter as the checkpoint that merging it into its base gives."""

import copy
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from headshear.checkpoints.base_card import card_values
from headshear.checkpoints.contents import ADAPTER, prediction_heads
from headshear.checkpoints.json_files import Values, read_json_object
from headshear.checkpoints.loading import load_model
from headshear.checkpoints.origin import Origin
from headshear.checkpoints.side_files import CARD, TOKENIZER, TOKENIZER_CONFIG
from headshear.checkpoints.streaming import write_streamed
from headshear.checkpoints.unpacked import Unpacked, side_files
from headshear.checkpoints.weight_files import weights_at_hand
from headshear.system import InputError, first_line, log
from headshear.system.files.ownership import RESULTS_FILE

_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_TABLE = re.compile(r"\.(embed_tokens|embed_in|embed_out|wte|word_embeddings|lm_head)\.")


def base_of(adapter: Origin) -> tuple[str, str | None]:
    """The name and revision of the model that it was trained on."""
    values = read_json_object(adapter.folder / ADAPTER)
    if not (name := values.get("base_model_name_or_path")) or not isinstance(name, str):
        raise InputError(f"{adapter.location} names no base model. Set base_model_name_or_path in {ADAPTER}.", "model")
    return name, values.get("revision")


def _unmergeable(adapter: Origin, reason: str) -> InputError:
    return InputError(f"the adapter {adapter.location} cannot be merged: {reason}. Give a merged model.", "model")


def _read(adapter: Origin) -> tuple[Any, dict[str, Tensor]]:
    import peft

    if not any(map(adapter.file, _WEIGHTS)):
        raise InputError(f"{adapter.location} has no {_WEIGHTS[0]}. Fetch it again.", "model")
    try:
        options, tensors = (
            peft.PeftConfig.from_pretrained(adapter.folder),
            peft.load_peft_weights(str(adapter.folder), "cpu"),
        )
    except Exception as error:  # peft passes on the errors of JSON, pickle and safetensors.
        raise _unmergeable(adapter, f"peft cannot read it ({first_line(error)})") from None
    if options.is_prompt_learning or getattr(options, "alora_invocation_tokens", None):
        raise _unmergeable(adapter, "it acts on some positions of a text, and not on weights")
    return options, tensors


def _changes(options: Any, tensors: dict[str, Tensor]) -> Values:
    """Of the config. An adapter may bring more tokens, or change only one of two tied matrices."""
    tables = {name: own for name, own in tensors.items() if _TABLE.search(name)}
    whole = [len(own) for name, own in tables.items() if re.search(rf"{_TABLE.pattern}(base_layer\.)?weight$", name)]
    is_tied = getattr(options, "ensure_weight_tying", False) or getattr(options, "trainable_token_indices", None)
    return ({"vocab_size": whole[0]} if whole else {}) | (
        {"tie_word_embeddings": False} if tables and not is_tied else {}
    )


def _merge(adapter: Origin, options: Any, tensors: dict[str, Tensor], config: Any, base: Origin, folder: Path) -> None:
    import peft

    log.info("Merging the adapter into %s.", base.name)
    model, changes = load_model(base, config, "cpu"), _changes(options, tensors)
    if "vocab_size" in changes:
        model.resize_token_embeddings(changes["vocab_size"], mean_resizing=False)
    if "tie_word_embeddings" in changes:
        model.get_output_embeddings().weight = torch.nn.Parameter(model.get_output_embeddings().weight.detach().clone())
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    options.base_model_name_or_path, options.inference_mode = model.name_or_path, True
    try:
        adapted = peft.PeftModel(model, options)
        loaded = peft.set_peft_model_state_dict(adapted, copy.copy(tensors))
        lost = [*loaded.unexpected_keys, *(key for key in loaded.missing_keys if ".lora_" in key)]
        merged = adapted.merge_and_unload(safe_merge=True)
    except (ValueError, RuntimeError, TypeError, KeyError, AttributeError) as error:
        raise _unmergeable(adapter, f"it does not fit {base.name} ({first_line(error)})") from None
    if lost:
        raise _unmergeable(adapter, f"only one of it and {base.name} has a place for {min(lost)}")
    write_streamed(merged, merged.state_dict() | prediction_heads(config, weights_at_hand(base)), folder)


def merged(adapter: Origin, config: Any, base: Origin) -> Unpacked:
    """The adapter's own tokenizer, licence and settings take the place of the base's."""
    options, tensors = _read(adapter)
    values, changes = read_json_object(base.folder / "config.json"), _changes(options, tensors)
    for section in (values, values.get("text_config")):
        if isinstance(section, dict):
            section |= changes
    files, own = side_files(base), side_files(adapter)
    if TOKENIZER_CONFIG in own:
        files = {name: path for name, path in files.items() if not TOKENIZER.fullmatch(name)}
    left = {RESULTS_FILE, *[CARD] * ("license" not in card_values(adapter))}
    files |= {name: path for name, path in own.items() if name not in left}
    adapter.faults.update(base.faults)

    def merge(folder: Path) -> None:
        _merge(adapter, options, tensors, config, base, folder)

    return Unpacked.of(adapter, values, files, merge, quantised_as=base.quantised_as, merged_into=base)
