"""A dense transformers model from a quantised folder's config and unpacked tensors."""

import json
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from headshear.checkpoints.configs import load_config
from headshear.checkpoints.contents import ignoring
from headshear.checkpoints.origin import Origin
from headshear.models import Model
from headshear.models.changes.skeletons import class_for
from headshear.runtime.modeling_headshear import require_whole
from headshear.system import InputError, first_line
from headshear.system.devices import pick_device


def dense_config(origin: Origin, values: dict[str, Any]) -> Any:
    # `load_config` holds every check of a config, and reads only from a folder.
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, Path(origin.name).name)
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(values))
        try:
            return load_config(folder, ignored=ignoring())[0]
        except InputError as error:
            raise InputError(str(error).replace(str(folder), origin.location)) from None


def dense_model(origin: Origin, config: Any, tensors: dict[str, Tensor], device: str | torch.device) -> Model:
    """In float32. The checkpoint's own code never runs."""
    options = {"dtype": torch.float32, "ignore_mismatched_sizes": True, "output_loading_info": True}
    try:
        model, info = class_for(config).from_pretrained(None, config=config, state_dict=tensors, **options)
        require_whole(origin.location, info)
        if path := origin.file("generation_config.json"):
            model.generation_config = GenerationConfig.from_pretrained(path.parent)
    except (ValueError, OSError) as error:
        # Our own classes name the folder that they were given, and here they were given none.
        raise InputError(f"{first_line(error).replace('of None', f'of {origin.location}')}.", "model") from None
    model.name_or_path = model.config.name_or_path = origin.location
    model.headshear_origin = origin
    return model.to(pick_device(str(device)))
