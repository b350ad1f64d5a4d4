"""A file of any architecture as a model of its original's class, read through the converter's mapping."""

import copy
import functools
from typing import Any

import torch
from torch import Tensor, nn

from headshear.formats.gguf.files import ARCHITECTURE, FLOATS, GgufFile
from headshear.formats.gguf.fusions import sources_in
from headshear.formats.gguf.mapped import MappedLayout
from headshear.formats.gguf.mapping import block_of, rows_of, text_parameters
from headshear.formats.gguf.template import mismatch
from headshear.models import Model
from headshear.system import InputError, track
from headshear.system.disk_cache.mapped import is_large, spilled

# Two conversions of one model may differ in these, and compute the same.
_INCIDENTAL = ("context_length", "block_count", "nextn_predict_layers", "vocab_size")
# What the converter may do to the values of a vector.
_CHANGES = (lambda values: values, lambda values: values + 1, lambda values: -values.exp())
# One of the two files may have passed through bfloat16.
_CLOSE: dict[str, Any] = {"rtol": 2**-7, "atol": 2**-14}


def _is_among(values: Tensor, known: Tensor) -> bool:
    """`known` is sorted."""
    after = torch.searchsorted(known, values).clamp(1, len(known) - 1)
    near = torch.stack([known[after - 1], known[after]])
    return bool(torch.isclose(near, values, rtol=2**-10, atol=2**-24).any(0).all())


def require_made_from(layout: MappedLayout, model: Model) -> None:
    """For a template that a user brings. A small parameter that was cut up or changed is known by its values."""
    template = layout.template
    for block, names in text_parameters(model).items():
        rest = [name for name in template.entries if block_of(name) == block and name not in layout.placements]
        small = [template.values(name).flatten() for name in rest if template.entries[name].type_name == "F32"]
        known = torch.cat([torch.tensor([-torch.inf, torch.inf]), *small]).sort().values
        for name in (name for name in names if not layout.is_whole(model, name)):
            values = rows_of(model, name).cpu().float().flatten()
            if not any(_is_among(change(values), known) for change in _CHANGES):
                raise mismatch(template, f"it does not hold {name}")


def _refusal(file: GgufFile, what: str) -> InputError:
    return InputError(
        f"{file.path} cannot be read as a form of its baseline: {what}. "
        "Give the model that it was made from, or score it with llama-perplexity.",
        "model",
    )


def _require_same_numbers(file: GgufFile, template: GgufFile) -> None:
    for key in template.fields.keys() & file.fields.keys():
        if key != ARCHITECTURE and (not key.startswith(f"{template.get(ARCHITECTURE)}.") or key.endswith(_INCIDENTAL)):
            continue
        ours, theirs = template.get(key), file.get(key)
        if ours != theirs and not (isinstance(ours, list) != isinstance(theirs, list)):
            raise _refusal(file, f"its {key} is {str(theirs)[:80]}, and the baseline's {str(ours)[:80]}")


def read_beside(file: GgufFile, layout: MappedLayout, original: Model) -> Model:
    """In float32. A large model's weights wait in files, and the original is left as it was."""
    template = layout.template
    _require_same_numbers(file, template)
    shapes = {name: entry.shape for name, entry in template.entries.items() if not layout.is_idle(name)}
    sources = sources_in(file, shapes)
    read = {name for source in sources.values() for name in source.names}
    for name in (name for name in file.entries if name not in read and not layout.is_idle(name)):
        raise _refusal(file, f"the baseline has no {name}")

    def values(name: str) -> Tensor:
        if (found := sources[name].values(file)).numel() != torch.Size(shapes[name]).numel():
            raise _refusal(file, f"its {name} has the shape {list(found.shape)}, and not {list(shapes[name])}")
        return found.reshape(shapes[name])

    for name in shapes:
        if name not in sources:
            raise _refusal(file, f"it has no {name}")
        is_loose = name not in layout.placements and template.entries[name].type_name in FLOATS
        if is_loose and not torch.allclose(values(name), template.values(name), **_CLOSE):
            raise _refusal(file, f"its {name} differs, and no parameter is known to stand for that")
    tensors, new = {name: functools.partial(values, name) for name in shapes}, {}
    for name, parameter in track(list(original.named_parameters()), "Unpacking"):
        own = layout.restored(original, name, tensors, torch.float32).contiguous()
        own = spilled(own) if is_large(original) and parameter.is_cpu else own.to(parameter.device)
        new[id(parameter)] = nn.Parameter(own, requires_grad=False)
    notes = {id(own): own for name, own in vars(original).items() if name.startswith("headshear_")}
    model = copy.deepcopy(original, new | notes).float()
    vars(model).pop("headshear_history", None)
    model.config.dtype = torch.float32
    return model
