"""What a TEXT argument names: a file, a folder, a built-in text, a Hub data set, or rows given in Python."""

import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from headshear.data.files import KINDS, Purpose, file_rows, folder_files, plain_blocks
from headshear.data.given import GIVEN_NAME, GivenText
from headshear.data.layouts import SEPARATOR, has_layout, row_texts
from headshear.data.reading_record import Tally
from headshear.system import InputError, first_line, local_path
from headshear.system.files.reading import file_kind
from headshear.system.files.rows import Rows, numbered

SELF = "self"
MIX = "mix"
# The texts that a model samples itself.
SAMPLED = (SELF, MIX)
# The second is the part of the first that no task reaches by default.
PYDOC, PYDOC_END = "pydoc", "pydoc-end"
# A Hub data set may be endless, so only its start is read.
HUB_CHARACTERS = 32 * 2**20
LONGBENCH_V2 = ("THUDM/LongBench-v2", "data.json")
_HUB_NAME = re.compile(r"(?P<path>[\w.-]+/[\w.-]+)(?::(?P<name>[\w.-]*))?(?::(?P<split>\w+))?")
_WIKITEXT = {"path": "Salesforce/wikitext", "name": "wikitext-2-raw-v1"}
_HUB_TEXTS: dict[str, dict[Purpose, dict[str, Any]]] = {
    "wikitext2": {"calibration": _WIKITEXT | {"split": "train"}, "evaluation": _WIKITEXT | {"split": "test"}},
    "c4": {
        "calibration": {"path": "allenai/c4", "data_files": "en/c4-train.00000-of-01024.json.gz", "split": "train"},
        "evaluation": {"path": "allenai/c4", "data_files": "en/c4-validation.00000-of-00008.json.gz", "split": "train"},
    },
}
NAMES = (*SAMPLED, PYDOC, PYDOC_END, *_HUB_TEXTS, "longbench-v2")
Reader = Callable[[Any, Tally], Iterator[str]]


@dataclass(frozen=True)
class Source:
    """`name` holds no local path. `pieces(tokenizer)` reads the text from its start, and may be called again."""

    name: str
    reader: Reader
    _tally: Tally = field(default_factory=Tally)

    def pieces(self, tokenizer: Any) -> Iterator[str]:
        self._tally.clear()
        return self.reader(tokenizer, self._tally)

    def record(self) -> dict[str, Any]:
        """What the latest call of `pieces` has read, as plain data."""
        return self._tally.record(self.name)


def _row_pieces(rows: Rows, column: str | None, tokenizer: Any, tally: Tally, keep: bool = False) -> Iterator[str]:
    """Each row's text, with a blank line between rows. Empty ones are left out, unless they are to `keep`."""
    separator = ""
    for text, layout in row_texts(rows, column, tokenizer):
        if text or keep:
            tally.add(text, layout, rows=1)
            yield separator + text
            separator = SEPARATOR


def _pydoc(_: Any, tally: Tally, skipped: float = 0) -> Iterator[str]:
    from pydoc_data.topics import topics

    # Many topics repeat paragraphs of others, and a model would copy those.
    text = SEPARATOR.join(dict.fromkeys(part for name in sorted(topics) for part in topics[name].split(SEPARATOR)))
    text = text[text.index(SEPARATOR, int(skipped * len(text))) :].lstrip() if skipped else text
    tally.add(text, "plain text")
    yield text


def _file_pieces(path: Path, column: str | None, tokenizer: Any, tally: Tally) -> Iterator[str]:
    if (rows := file_rows(path, lambda names: has_layout(names, column))) is not None:
        yield from _row_pieces(rows, column, tokenizer, tally)
        return
    for block in plain_blocks(path):
        tally.add(block, "plain text")
        yield block


def _local(path: Path, purpose: Purpose, column: str | None) -> Reader:
    folder = path if path.is_dir() else path.parent
    files, others, split = folder_files(path, purpose, column) if path.is_dir() else ([path], [], None)
    if odd := [file for file in files if not file.is_file()]:
        raise InputError(f"{odd[0]} is a pipe, a device or a broken link. A text is read more than once: give a file.")

    def read(tokenizer: Any, tally: Tally) -> Iterator[str]:
        tally.split, tally.passed_over = split, [file.relative_to(folder).as_posix() for file in others]
        for index, file in enumerate(files):
            if index:
                yield SEPARATOR
            tally.files.append(file.relative_to(folder).as_posix())
            yield from _file_pieces(file, column, tokenizer, tally)

    return read


def hub_file(repository: str, name: str, advice: str) -> Path:
    """A file of a Hub data set, which is fetched once and then cached."""
    import huggingface_hub

    try:
        return Path(huggingface_hub.hf_hub_download(repository, name, repo_type="dataset"))
    except Exception as error:  # The client also passes on its HTTP library's errors.
        cause = first_line(error.__cause__ or error)
        raise InputError(f"The Hub did not supply {name} of {repository} ({cause}). {advice}") from None


def _hub_rows(text: str, arguments: dict[str, Any]) -> Iterator[Any]:
    import datasets

    try:
        yield from datasets.load_dataset(**arguments, streaming=True)
    except Exception as error:  # datasets passes on whatever its network and file backends raise.
        raise InputError(
            f"{text!r} is not a local file, and reading the Hub data set {arguments['path']} failed "
            f"({first_line(error)}). Check the name (ORG/NAME[:CONFIG[:SPLIT]]) and the connection, or give a file.",
            "text",
        ) from None


def _start_of(pieces: Iterator[str]) -> Iterator[str]:
    characters = 0
    for piece in pieces:
        yield piece
        if (characters := characters + len(piece)) >= HUB_CHARACTERS:
            return


def _hub(text: str, arguments: dict[str, Any], column: str | None) -> Reader:
    def read(tokenizer: Any, tally: Tally) -> Iterator[str]:
        if "data_files" in arguments:
            tally.files.append(arguments["data_files"])
        else:
            tally.split = arguments["split"]
        # The papers join all of WikiText's rows, and its empty ones move the perplexity by 2%.
        rows, keep = numbered(_hub_rows(text, arguments), text), text == "wikitext2"
        return _start_of(_row_pieces(rows, column, tokenizer, tally, keep))

    return read


def _longbench_v2(column: str | None) -> Reader:
    def read(tokenizer: Any, tally: Tally) -> Iterator[str]:
        # `datasets` would hold this one array whole, and fetch it again for each pass.
        path = hub_file(*LONGBENCH_V2, "Check the connection, or give a local copy with --column context.")
        tally.files.append(LONGBENCH_V2[1])
        return _start_of(_file_pieces(path, column or "context", tokenizer, tally))

    return read


def names_hub_data_set(text: str) -> bool:
    return bool(_HUB_NAME.fullmatch(text)) and not text.startswith(".") and file_kind(Path(text)) not in KINDS


def is_remote(text: str) -> bool:
    """Whether reading it may download something."""
    is_named = text in (*_HUB_TEXTS, "longbench-v2")
    return is_named or (names_hub_data_set(text) and not os.path.exists(local_path(text)))


def find_source(text: str, purpose: Purpose, column: str | None = None) -> Source:
    """Resolve a name without reading its text. A built-in name wins over a file, which "./name" reaches."""
    if isinstance(text, GivenText):
        name, rows = str(text), text.rows
        return Source(name, lambda tokenizer, tally: _row_pieces(numbered(rows, name), column, tokenizer, tally))
    if text == PYDOC:
        return Source(PYDOC, _pydoc)
    if text == PYDOC_END:
        return Source(PYDOC_END, lambda tokenizer, tally: _pydoc(tokenizer, tally, 0.4))
    if text in SAMPLED:
        raise InputError(
            f"{text!r} is for calibration only. Evaluate on human-written text, such as {PYDOC!r}.", "text"
        )
    if text in _HUB_TEXTS:
        return Source(text, _hub(text, _HUB_TEXTS[text][purpose], column))
    if text == "longbench-v2":
        return Source(text, _longbench_v2(column))
    path = local_path(text)
    if os.path.exists(path):
        return Source(path.absolute().name, _local(path, purpose, column))
    if names_hub_data_set(text) and (match := _HUB_NAME.fullmatch(text)):
        split = match["split"] or ("train" if purpose == "calibration" else "test")
        return Source(text, _hub(text, {"path": match["path"], "name": match["name"] or None, "split": split}, column))
    if GIVEN_NAME.fullmatch(text):
        raise InputError(
            f"{text!r} stands for a list or a data set that was given in Python, and recipes do not hold those. "
            "Give it again as an override, in Python or as a file.",
            "text",
        )
    raise InputError(
        f"{text!r} does not exist. Give a file, a folder, a Hub data set (ORG/NAME[:CONFIG[:SPLIT]]) "
        f"or one of: {', '.join(NAMES)}.",
        "text",
    )
