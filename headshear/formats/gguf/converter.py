"""Running llama.cpp's convert_hf_to_gguf.py on a model as it is now."""

import os
import re
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from safetensors.torch import save_file

from headshear.checkpoints.configs import load_config
from headshear.checkpoints.contents import ignoring, prediction_heads
from headshear.checkpoints.json_files import read_json_object, write_json_object
from headshear.checkpoints.loading import load_model
from headshear.checkpoints.origin import origin_of
from headshear.checkpoints.side_files import TOKENIZER_CONFIG
from headshear.checkpoints.weight_files import INDEX, weights_at_hand
from headshear.checkpoints.writing import write_all_but_weights, write_checkpoint
from headshear.formats.gguf.files import GgufFile, read_file
from headshear.formats.gguf.general import file_stem
from headshear.models import Model, Tokenizer, family_name, text_config
from headshear.system import InputError, local_path, log, warn
from headshear.system.disk_cache.entries import tensor_digest
from headshear.system.disk_cache.folder import scratch_folder

SCRIPT, VARIABLE = "convert_hf_to_gguf.py", "LLAMA_CPP_DIR"
WAY_TO_IT = (
    "Get llama.cpp's converter with `git clone --depth 1 https://github.com/ggml-org/llama.cpp`, "
    "and add `--converter llama.cpp`."
)
_HEADS_FILE = "model-prediction-heads.safetensors"


@dataclass(frozen=True)
class Conversion:
    """16-bit files of the language model, and of what reads images or sound for it."""

    template: GgufFile
    projector: GgufFile | None = None


def find_script(given: str | None) -> Path | None:
    """`given` is the script or its checkout. By default the environment names one, if any."""
    if not (named := given or os.environ.get(VARIABLE)):
        return None
    path = local_path(named).absolute()
    if not (script := path / SCRIPT if path.is_dir() else path).is_file() or script.suffix != ".py":
        source = named if given else f"{named}, which {VARIABLE} names,"
        raise InputError(f"{source} is neither {SCRIPT} nor a folder that holds it. {WAY_TO_IT}", "converter")
    return script


def has_towers(model: Model) -> bool:
    return any(getattr(model.config, f"{sense}_config", None) for sense in ("vision", "audio"))


def _is_stored_in(folder: Path, model: Model) -> bool:
    with suppress(InputError):
        config, origin = load_config(folder, ignored=ignoring())
        stored = load_model(origin, config, "cpu", stream=True)
        return len({tensor_digest(sorted(either.state_dict().items())) for either in (model, stored)}) == 1
    return False


def _write_source(model: Model, tokenizer: Tokenizer, folder: Path) -> None:
    """Weights that are as they were published are only linked."""
    origin = origin_of(model)
    files = weights_at_hand(origin) if origin else []
    if files and origin and _is_stored_in(origin.folder.absolute(), model):
        write_all_but_weights(model, tokenizer, folder)
        for path in [*files, *[origin.folder.absolute() / INDEX] * (len(files) > 1)]:
            (folder / path.name).symlink_to(path)
    else:
        write_checkpoint(model, tokenizer, folder)
        if heads := prediction_heads(model.config, files):
            save_file(heads, folder / _HEADS_FILE)
            if (folder / INDEX).exists():
                index = read_json_object(folder / INDEX)
                index["weight_map"] |= dict.fromkeys(heads, _HEADS_FILE)
                write_json_object(folder / INDEX, index)
    # The converter trusts any tokenizer's code. Here only that may run which the user has let run already.
    if not type(tokenizer).__module__.startswith("transformers_modules") and (folder / TOKENIZER_CONFIG).exists():
        settings = read_json_object(folder / TOKENIZER_CONFIG)
        write_json_object(folder / TOKENIZER_CONFIG, {key: own for key, own in settings.items() if key != "auto_map"})


def _lacks_prediction_head(model: Model, folder: Path) -> bool:
    """A fine-tuned model has usually lost the head that its config or its family promises."""
    counts = (getattr(text_config(model), key, 0) for key in ("num_nextn_predict_layers", "mtp_num_hidden_layers"))
    is_promised = any(counts) or family_name(model).startswith(("qwen3_5", "qwen3_next"))
    return is_promised and not prediction_heads(model.config, [*folder.glob("*.safetensors")])


def _run(script: Path, *arguments: object) -> str | None:
    """Why it failed, if it did."""
    command = [sys.executable, *map(str, (script, *arguments))]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    lines = done.stderr.strip().splitlines() or [f"status {done.returncode}"]
    reason = next((line for line in reversed(lines) if re.match(r"[\w.]*Error\b|ERROR", line)), lines[-1])
    # A bare AssertionError says nothing, and the line above it does.
    reason = " ".join(line.strip(" ^~") for line in lines[-3:]) if reason.strip().endswith("Error") else reason
    return reason.strip()[:400].rstrip(".") if done.returncode else None


def convert(script: Path, model: Model, tokenizer: Tokenizer, with_projector: bool = True) -> Conversion:
    log.info("Converting the model with %s.", SCRIPT)
    with scratch_folder() as scratch:
        (source := scratch / "model").mkdir()
        _write_source(model, tokenizer, source)
        options = source, "--outtype", "f16", f"--model-name={file_stem(model)}", "--outfile"
        path, lacks_head = scratch / "text.gguf", _lacks_prediction_head(model, source)
        reason = _run(script, *options, path, *["--no-mtp"] * lacks_head)
        if reason := _run(script, *options, path) if reason and "--no-" in reason else reason:
            raise InputError(
                f"{SCRIPT} could not convert this model ({reason}). Update llama.cpp, or use another format.",
                "converter",
            )
        template, path = read_file(path), scratch / "mmproj.gguf"
        if not (with_projector and has_towers(model)):
            return Conversion(template)
        if reason := _run(script, *options, path, "--mmproj"):
            fault = "The converter wrote no mmproj file, so llama.cpp can give this model text alone."
            warn(f"{fault} It said: {reason}.", public=fault)
        return Conversion(template, None if reason else read_file(path))
