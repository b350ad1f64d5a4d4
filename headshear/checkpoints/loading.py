"""Loading a checkpoint, whole or streamed."""

import copy
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from headshear.checkpoints.contents import ADAPTER, require_all_used, require_float_weights
from headshear.checkpoints.origin import Origin
from headshear.checkpoints.side_files import GENERATION_CONFIG, fetch_side_files
from headshear.checkpoints.streaming import load_streamed
from headshear.checkpoints.weight_files import stored_dtype, weight_files
from headshear.models import Model
from headshear.models.changes.skeletons import class_for
from headshear.runtime.modeling_headshear import require_whole
from headshear.system import InputError, first_line, suggest
from headshear.system.devices import pick_device

_DTYPES = ("auto", "float32", "bfloat16", "float16")


@contextmanager
def _without_adapter(origin: Origin) -> Iterator[Path]:
    """transformers applies any adapter that lies beside the weights, although they usually hold it already."""
    if not origin.at_hand(ADAPTER):
        yield origin.folder
        return
    with tempfile.TemporaryDirectory() as links:
        for path in origin.folder.absolute().iterdir():
            if path.name != ADAPTER:
                Path(links, path.name).symlink_to(path)
        yield Path(links)


def _load_resident(origin: Origin, config: Any, dtype: Any, device_map: Any) -> Model:
    with _without_adapter(origin) as folder:
        model, info = class_for(config).from_pretrained(
            folder,
            config=config,
            dtype=dtype,
            device_map=device_map,
            use_safetensors=True,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    require_whole(origin.location, info | {"unexpected_keys": ()})
    require_all_used(origin, config, info["unexpected_keys"])
    return model


def load_model(
    origin: Origin, config: Any, device: str = "auto", dtype: str = "auto", device_map: Any = None, stream: bool = False
) -> Model:
    """A streamed model keeps its checkpoint's dtype, and is for headshear's own measurements alone."""
    if dtype not in _DTYPES:
        raise InputError(f"{dtype!r} is unknown. {suggest(dtype, _DTYPES)}", "dtype")
    fetch_side_files(origin)
    files, target, config = weight_files(origin), pick_device(device), copy.deepcopy(config)
    config.dtype = stored_dtype(files) or config.dtype
    if GENERATION_CONFIG in (origin.listing or ()):
        origin.file(GENERATION_CONFIG)
    require_float_weights(origin, files)
    try:
        if stream:
            model = load_streamed(origin, config, files, target)
        else:
            model = _load_resident(origin, config, config.dtype if dtype == "auto" else dtype, device_map)
    except InputError:
        raise
    except (ValueError, OSError) as error:
        raise InputError(f"{first_line(error)}.", "model") from None
    model.name_or_path = model.config.name_or_path = origin.location
    model.headshear_origin = origin.absolute()
    return model if stream or device_map is not None else model.to(target)
