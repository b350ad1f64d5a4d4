"""The default system prompt and sampling, for Ollama, which uses neither a file's template nor its settings."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from headshear.data.turns import is_chat_model, prompt_text
from headshear.formats.gguf.general import sampling_of
from headshear.models import Model, Tokenizer
from headshear.system import InputError, warn
from headshear.system.files.reading import read_small_text

# The Hub reads the last two for `ollama run hf.co/...`.
MODELFILE, SYSTEM, PARAMETERS = FILES = ("Modelfile", "system", "params")
_QUESTION = {"role": "user", "content": "Qxqxq"}
_MARK = "Sxsxs"


def default_system_prompt(tokenizer: Tokenizer) -> str | None:
    """The system message that gives the same prompt as having none."""
    with suppress(InputError):
        if is_chat_model(tokenizer):
            plain = prompt_text(tokenizer, [_QUESTION], "")
            marked = prompt_text(tokenizer, [{"role": "system", "content": _MARK}, _QUESTION], "")
            before, found, after = marked.partition(_MARK)
            if found and plain.startswith(before) and plain[len(before) :].endswith(after):
                return plain[len(before) : len(plain) - len(after)] or None
    return None


def pointing_to(folder: Path, file: str) -> dict[str, str]:
    if not (path := folder / MODELFILE).is_file():
        return {}
    return {MODELFILE: re.sub("(?m)^FROM .*$", lambda _: f"FROM ./{file}", read_small_text(path, 2**20), count=1)}


def write_files(model: Model, tokenizer: Tokenizer, file: Path, projector: Path | None) -> None:
    # Ollama penalises repetition unless it is told not to.
    parameters: dict[str, Any] = {"repeat_penalty": 1.0}
    parameters |= {name.replace("repetition", "repeat"): value for name, value in sampling_of(model).items()}
    lines = [f"FROM ./{path.name}" for path in (file, projector) if path]
    if system := default_system_prompt(tokenizer):
        file.with_name(SYSTEM).write_text(system, encoding="utf-8")
        if '"""' in system or system.endswith('"'):
            warn("A Modelfile cannot quote the model's default system prompt, so it has none.", public=True)
        else:
            lines.append(f'SYSTEM """{system}"""')
    lines += [f"PARAMETER {name} {value}" for name, value in parameters.items()]
    file.with_name(MODELFILE).write_text("\n".join(lines) + "\n", encoding="utf-8")
    file.with_name(PARAMETERS).write_text(json.dumps(parameters, indent=2) + "\n", encoding="utf-8")
