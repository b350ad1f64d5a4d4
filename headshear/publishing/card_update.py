"""Putting new scores on a card, and leaving the rest as its owner left it."""

import re
from pathlib import Path
from typing import Any

from huggingface_hub.repocard import REGEX_YAML_BLOCK

from headshear.checkpoints.base_card import MAX_TEXT_CHARACTERS
from headshear.checkpoints.side_files import CARD
from headshear.publishing.card import card_metadata, scored_sections, with_metadata
from headshear.publishing.public_record import public_record
from headshear.system import InputError
from headshear.system.files.reading import read_small_text
from headshear.system.files.yaml_files import parse_yaml

# Where a section goes on a card that lacks it.
_BEFORE = {"Verdict": "(Files|Load it)", "Files": "Load it", "Scores": "Limits"}


def read_card(folder: Path) -> tuple[dict[str, Any], str]:
    """Its metadata, and the text below that."""
    text = read_small_text(folder / CARD, MAX_TEXT_CHARACTERS)
    block = REGEX_YAML_BLOCK.search(text)
    metadata = (parse_yaml(block[2], str(folder / CARD)) if block else None) or {}
    if not isinstance(metadata, dict):
        raise InputError(f"{folder / CARD}: the metadata between its first two --- lines is not a mapping. Mend it.")
    return metadata, text[block.end() :] if block else text


def with_section(body: str, title: str, content: str) -> str:
    section = f"## {title}\n\n{content.strip()}\n\n"
    for pattern in (rf"^## {title}[ \t]*\n.*?(?=^##? |\Z)", rf"^(?=## {_BEFORE[title]}[ \t]*$)"):
        if found := re.search(pattern, body, re.MULTILINE | re.DOTALL):
            return body[: found.start()] + section + body[found.end() :]
    return f"{body.rstrip()}\n\n{section}"


def updated_card(folder: Path, results: dict[str, Any]) -> str:
    """The folder's card with the verdict, scores and `model-index` of `results`."""
    (metadata, body), record = read_card(folder), public_record(results)
    for title, content in scored_sections(record).items():
        body = with_section(body, title, content)
    index = card_metadata(record, []).to_dict().get("model-index")
    return with_metadata(body.rstrip() + "\n", metadata | ({"model-index": index} if index else {}))
