"""llama.cpp's own files of a model: what they take, and making them with an importance matrix."""

import re
from collections.abc import Iterable
from pathlib import Path

import gguf
from torch import Tensor

from headshear.compress.quantize.tags import WIDTHS
from headshear.formats.gguf import files, programs
from headshear.formats.gguf.files import Entry, Fields
from headshear.models import Tokenizer
from headshear.system import RunError, log, track
from headshear.system.disk_cache.folder import scratch_folder

PROGRAMS = ("llama-imatrix", "llama-quantize")
_CONVERTED = re.compile(r"^\[ *\d+/ *\d+\] +(\S+) .*-> .*\((\w+)\)\s*$", re.MULTILINE)


def _typed(entry: Entry, name: str | None) -> Entry:
    if name is None:
        return entry
    block, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name.upper()]]
    return entry._replace(bytes=entry.weights // block * size)


def standard_sizes(fields: Fields, entries: list[Entry], tags: Iterable[str] = WIDTHS) -> dict[str, int]:
    """The bytes of each file that llama-quantize would make of one with this header."""
    sizes, metadata = {}, files.fields_bytes(fields)
    with scratch_folder() as folder:
        files.write_file(folder / "empty.gguf", fields, entries, None)
        for tag in tags:
            said = programs.run("llama-quantize", "--dry-run", folder / "empty.gguf", tag)
            if not (types := dict(_CONVERTED.findall(said.stdout + said.stderr))) and tag != "F16":
                raise RunError("llama-quantize --dry-run named no types. Upgrade llama.cpp, or give a size in bytes.")
            sizes[tag] = files.file_bytes(metadata, [_typed(entry, types.get(entry.name)) for entry in entries])
    return sizes


def write_importance(original: Path, text: Path, count: int, length: int, path: Path) -> None:
    log.info("Running llama-imatrix on %d x %d tokens.", count, length)
    options = "-f", text, "-c", length, "-b", length, "--chunks", count, "--no-ppl", "--parse-special", "--no-escape"
    programs.run("llama-imatrix", "-m", original, *options, "-o", path, *programs.threads())


def write_standard(original: Path, importance: Path, tag: str, path: Path, options: Iterable[str] = ()) -> None:
    programs.run("llama-quantize", "--imatrix", importance, *options, original, path, tag, programs.threads()[1])


def standard_files(original: Path, tags: Iterable[str], sequences: Tensor, tokenizer: Tokenizer) -> Iterable[Path]:
    """Calibrated on those sequences. Each lies beside the original until the next is asked for."""
    text, importance = original.with_name("calibration.txt"), original.with_name("imatrix.gguf")
    # Text that a model sampled may come to fewer tokens when it is split again.
    text.write_text("".join(tokenizer.batch_decode(sequences)) * 3, encoding="utf-8")
    write_importance(original, text, len(sequences), sequences.shape[1], importance)
    for tag in track(list(tags), "Making llama.cpp's files"):
        write_standard(original, importance, tag, path := original.with_name(f"{tag}.gguf"))
        yield path
        path.unlink()
