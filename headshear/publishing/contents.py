"""What a repository is to hold: a folder's files under their public names, beside any other sizes of the same model."""

import re
import tempfile
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi

from headshear.checkpoints.base_card import MAX_TEXT_CHARACTERS
from headshear.checkpoints.side_files import CARD
from headshear.formats.base import Place
from headshear.publishing.card import card_for_repository
from headshear.publishing.card_files import TITLE, files_section, format_of, renamed, sizes_of
from headshear.publishing.card_update import with_section
from headshear.publishing.files import Upload
from headshear.publishing.public_files import RECORDS
from headshear.reports.sizes import Row, recommended
from headshear.system import log
from headshear.system.files.ownership import RESULTS_FILE, own_results
from headshear.system.files.reading import parse_json, read_small_text
from headshear.system.files.writing import to_json

Record = dict[str, Any]


@dataclass(frozen=True)
class Contents:
    files: dict[str, Upload]
    # Of what is there already: the files that stay, and those whose new version holds all that they do.
    kept: frozenset[str] = frozenset()
    extended: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Earlier:
    """What a repository holds of a model that headshear published."""

    names: Collection[str] = ()
    record: Record = field(default_factory=dict)
    card: str | None = None

    @classmethod
    def at(cls, api: HfApi, repo_id: str, commit: str | None, names: Collection[str]) -> "Earlier":
        with tempfile.TemporaryDirectory() as scratch:
            for name in (name for name in (RESULTS_FILE, CARD) if name in names and RESULTS_FILE in names):
                api.hf_hub_download(repo_id, name, revision=commit, local_dir=scratch)
            card = read_small_text(path, MAX_TEXT_CHARACTERS) if (path := Path(scratch, CARD)).exists() else None
            return cls(names, own_results(Path(scratch)), card)

    def other_sizes(self, record: Record, ours: Collection[str]) -> list[Row]:
        digests = {(either.get("model") or {}).get("digest") for either in (self.record, record)}
        if len(digests) > 1 or None in digests or format_of(self.record) is not format_of(record):
            return []
        return [row for row in sizes_of(self.record, self.names) if row["file"] in {*self.names} - {*ours}]


def _record(files: dict[str, Upload]) -> Record:
    record = parse_json(files[RESULTS_FILE].text(), RESULTS_FILE) if RESULTS_FILE in files else {}
    return record if isinstance(record, dict) and "savings" in record else {}


def takes_other_sizes(files: dict[str, Upload]) -> bool:
    return (kind := format_of(_record(files))) is not None and not kind.is_checkpoint


def contents_for(folder: Path, files: dict[str, Upload], place: Place, earlier: Earlier, overwrite: bool) -> Contents:
    """Beside other sizes, the repository keeps its own card and records, unless `overwrite`. Only their lists grow."""
    record, repo_id, kept = _record(files), str(place.repository), frozenset[str]()
    kind, sizes = format_of(record), sizes_of(record, files)
    # The file of a local model bears the name of the user's folder, and goes up under the repository's.
    if sizes and (record["model"] or {"local": True})["local"]:
        stem, own = re.sub("(?i)-gguf$", "", place.folder), {renamed(row["file"], "") for row in sizes}
        is_weights = {
            name: name.endswith(".gguf") and renamed(name, "") in own and name not in (kind.side_files if kind else ())
            for name in files
        }
        files = {renamed(name, stem) if is_weights[name] else name: upload for name, upload in files.items()}
        sizes = [row | {"file": renamed(row["file"], stem)} if row["file"].endswith(".gguf") else row for row in sizes]
    gguf = next((row["file"] for row in sizes if row["file"].endswith(".gguf")), None)
    card = card_for_repository(files[CARD].text(), repo_id, place.revision, gguf) if CARD in files else None
    texts, others = {}, earlier.other_sizes(record, files)
    if others:
        log.info("Adding to the %d other sizes of this model that %s holds.", len(others), repo_id)
        kept = frozenset({*earlier.names} - {*files})
        if overwrite:
            others = [row | {"described": False} for row in others]
        else:
            described = {row["file"] for row in sizes_of(earlier.record, earlier.names) if row.get("described")}
            sizes = [row | {"described": row["file"] in described} for row in sizes]
            record, card = earlier.record, earlier.card or card
            kept |= {*RECORDS} - {RESULTS_FILE}
            files = {name: upload for name, upload in files.items() if name not in kept}
    if kind and (others or "sizes" in record):
        sizes = sorted([*sizes, *others], key=lambda row: row["bytes"])
        place = Place(place.folder, {*files, *kept}, repo_id, place.revision)
        card = card and with_section(card, TITLE, files_section(record, sizes, place))
        texts = {RESULTS_FILE: to_json(record | {"sizes": sizes})} | kind.pointing_to(
            folder, recommended(sizes)["file"]
        )
    texts |= {CARD: card} if card else {}
    files = files | {name: Upload(text.encode()) for name, text in texts.items()}
    return Contents(files, kept, frozenset(texts if others else ()))
