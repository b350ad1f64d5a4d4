"""A file from llama.cpp's converter, which lends its tokenizer and its description to a model."""

import re
from dataclasses import replace
from pathlib import Path

import torch
from gguf import GGUFValueType
from torch import Tensor

from headshear.formats.gguf.architectures import ARCHITECTURES
from headshear.formats.gguf.files import ARCHITECTURE, FLOATS, Fields, GgufFile, read_file, typed
from headshear.formats.gguf.hyperparameters import Hyperparameters
from headshear.formats.gguf.pairing import foreign_token
from headshear.formats.gguf.rope import TABLES
from headshear.formats.gguf.special_tokens import (
    CHAT_TEMPLATE,
    STOPS,
    chat_template_fields,
    special_token_fields,
    stop_ids,
)
from headshear.formats.gguf.tensors import EMBEDDING, OUTPUT, Slot, slots_of
from headshear.formats.gguf.vocabulary import TOKENS, description_of
from headshear.models import Model, Tokenizer
from headshear.system import InputError
from headshear.system.disk_cache.mapped import release

# Anything else may hold a path or a name from the machine that made the template.
_VOCABULARY = re.compile(r"tokenizer\.ggml\.(model|pre|tokens|token_type|scores|merges|precompiled_charsmap)")
_LICENCE, _IDENTIFIER = "general.license", re.compile(r"[a-z][a-z0-9.+-]{0,40}")


def mismatch(template: GgufFile, what: str) -> InputError:
    return InputError(
        f"{template.path} was not made from this model: {what}. "
        "Convert this very model with llama.cpp's convert_hf_to_gguf.py, or pass --converter in place of the file.",
        "template",
    )


def read_template(path: Path) -> GgufFile:
    template = read_file(path)
    if quantised := [entry for entry in template.entries.values() if entry.type_name not in FLOATS]:
        raise InputError(
            f"{path} is quantised ({quantised[0].name} is {quantised[0].type_name}), so it cannot be "
            "compared with the model. Convert the model with --outtype f16, bf16 or f32.",
            "template",
        )
    if EMBEDDING not in template.entries or not isinstance(template.get(TOKENS), list):
        raise InputError(f"{path} lacks the weights or the tokenizer. Convert the whole model.", "template")
    return template


def require_same_kind(template: GgufFile, numbers: Hyperparameters) -> None:
    """What holds before and after any edit, and needs no weights."""
    architecture, tokens = ARCHITECTURES[numbers.family].name, template.get(TOKENS)
    if template.get(ARCHITECTURE) != architecture:
        raise mismatch(
            template, f"its architecture is {template.get(ARCHITECTURE)!r}, and the model's {architecture!r}"
        )
    sizes = {"block_count": len(numbers.windows), "embedding_length": numbers.hidden}
    for key, size in sizes.items():
        if (found := template.get(f"{architecture}.{key}")) != size:
            raise mismatch(template, f"its {key} is {found}, and the model's {size}")
    if len(tokens) > numbers.vocabulary:
        raise mismatch(template, f"it has {len(tokens)} tokens, and the model {numbers.vocabulary}")


def require_same_tokenizer(template: GgufFile, model: Model, tokenizer: Tokenizer) -> None:
    tokens = template.get(TOKENS)
    if (index := foreign_token(template, tokenizer)) is not None:
        raise mismatch(template, f"its token {index} is {tokens[index]!r}, which is not the tokenizer's")
    if (merges := template.get("tokenizer.ggml.merges")) and hasattr(tokenizer, "backend_tokenizer"):
        ours = description_of(tokenizer)["model"].get("merges", ())
        if merges != [" ".join(part.replace(" ", "Ġ") for part in pair) for pair in ours]:
            raise mismatch(template, "its merges are not the tokenizer's")
    if (eos := template.get(STOPS[0])) not in (None, *stop_ids(model, tokenizer, tokens)):
        raise mismatch(template, f"its EOS token is {eos}, at which the model does not stop")
    if (template.get(CHAT_TEMPLATE) or "").strip() != (chat_template_fields(tokenizer)[CHAT_TEMPLATE] or "").strip():
        raise mismatch(template, "its chat template is not the tokenizer's")


def _holds(template: GgufFile, slot: Slot, parameter: Tensor) -> bool:
    dtype = FLOATS[template.entries[slot.name].type_name]
    theirs, ours = template.values(slot.name), slot.stored(parameter)
    if torch.equal(theirs, ours.to(dtype).float()):
        return True
    # The model may have been rounded too, when it was loaded.
    error = max(torch.finfo(dtype).eps, torch.finfo(parameter.dtype).eps)
    return torch.allclose(theirs, ours.float(), rtol=error, atol=2**-24 + error * slot.offset)


def require_same_weights(template: GgufFile, model: Model, numbers: Hyperparameters) -> None:
    """Every tensor, under the name, row order and offset that it will be written with."""
    slots = {slot.name: slot for slot in slots_of(model, numbers, len(template.get(TOKENS)))}
    if numbers.tied:
        # The converter writes a tied output layer only if the checkpoint stores it.
        slots.pop(OUTPUT, None)
        if OUTPUT in template.entries:
            slots[OUTPUT] = replace(slots[EMBEDDING], name=OUTPUT)
    if odd := (template.entries.keys() - TABLES) ^ slots.keys():
        raise mismatch(template, f"only one of them has {min(odd)}")
    for name, slot in slots.items():
        if (shape := template.entries[name].shape) != slot.shape:
            raise mismatch(template, f"its {name} has the shape {list(shape)}, not {list(slot.shape)}")
        if not _holds(template, slot, model.get_parameter(slot.parameter)):
            raise mismatch(template, f"its {name} differs from {slot.parameter}")
        release()


def _numeric(template: GgufFile) -> Fields:
    fields = template.fields.items()
    return {key: own for key, own in fields if own.value != [] and GGUFValueType.STRING not in (own.type, own.sub_type)}


def lent_fields(template: GgufFile, model: Model, tokenizer: Tokenizer) -> Fields:
    """Its vocabulary, with the model's stops and templates."""
    fields = {key: own for key, own in template.fields.items() if _VOCABULARY.fullmatch(key) and own.value != []}
    fields |= {
        key: own
        for key, own in _numeric(template).items()
        if key.startswith(("tokenizer.ggml.", "general.sampling.")) and key not in STOPS
    }
    own = special_token_fields(model, tokenizer, template.get(TOKENS)) | chat_template_fields(tokenizer)
    if _IDENTIFIER.fullmatch(licence := str(template.get(_LICENCE, ""))):
        own[_LICENCE] = licence
    # llama.cpp knows by this name alone that Phi-3's special tokens swallow the spaces after them.
    if re.search("(?i)phi-?3", str(template.get("general.name"))):
        own["general.name"] = "Phi-3"
    return fields | typed(own)


def lent_numbers(template: GgufFile) -> Fields:
    """Those of its architecture but RoPE's, by bare keys."""
    prefix = f"{template.get(ARCHITECTURE)}."
    own = {key.removeprefix(prefix): field for key, field in _numeric(template).items() if key.startswith(prefix)}
    return {key: field for key, field in own.items() if not key.startswith("rope.")}
