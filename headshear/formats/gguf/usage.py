"""The commands that run a file, from a folder or from the Hub."""

import shlex
from typing import Any

from headshear.formats.base import Place
from headshear.formats.gguf.locating import PROJECTOR
from headshear.reports.markdown import fenced


def _tag(place: Place, size: dict[str, Any]) -> str | None:
    """None where another file of the repository has it too."""
    tag = size["file"].removesuffix(".gguf").rpartition("-")[2]
    return tag if sum(name.endswith(f"-{tag}.gguf") for name in place.files) == 1 else None


def command(program: str, place: Place, size: dict[str, Any]) -> str:
    """With the options under which its memory was counted."""
    if place.is_on_main:
        tag = _tag(place, size)
        words = [f"-hf {place.repository}:{tag}" if tag else f"-hf {place.repository} -hff {shlex.quote(size['file'])}"]
    else:
        words = [f"-m {place.path(size['file'])}", *[f"--mmproj {place.path(PROJECTOR)}"] * (PROJECTOR in place.files)]
    words += [f"-c {size['context']} -np 1 -fa on"] if size.get("context") else []
    return " ".join([program, *words, *["-ctk q8_0 -ctv q8_0"] * (size.get("cache_bits") == 8)])


def card_text(place: Place, size: dict[str, Any]) -> str:
    lines = [command(program, place, size) for program in ("llama-cli", "llama-server")]
    if place.is_on_main:
        in_ollama = f"ollama run hf.co/{place.repository}:{_tag(place, size) or shlex.quote(size['file'])}"
    else:
        in_ollama = f"ollama create my-model -f {place.path('Modelfile')} && ollama run my-model"
        lines = [*place.download(), *lines]
    return (
        "In [llama.cpp](https://github.com/ggml-org/llama.cpp), as a chat or as a server:\n\n"
        f"{fenced(chr(10).join(lines), 'sh')}\n\nIn Ollama:\n\n{fenced(in_ollama, 'sh')}"
    )
