"""The section of a card that lists a quantised model's files, and says how to run one."""

import re
from collections.abc import Iterable
from typing import Any

from headshear.formats.base import Format, Place
from headshear.formats.registry import DEFAULT_FORMAT, FORMATS
from headshear.formats.type_maps import found_types
from headshear.reports.markdown import escape, table_to_markdown
from headshear.reports.sizes import Row, recommendation, recommended, sizes_table
from headshear.reports.verdict import KL, score_name_parts

Record = dict[str, Any]
TITLE = "Files"
_ENDING = re.compile(r".*?((-[\d.]+bpw(-\w+){1,2})?\.\w+)")


def format_of(record: Record) -> type[Format] | None:
    """That of a quantised model, if it is installed."""
    name = record.get("recipe", {}).get("format", DEFAULT_FORMAT)
    return FORMATS[name] if found_types(record.get("findings", [])) and name in FORMATS else None


def renamed(file: str, stem: str) -> str:
    """With another name for the model. A size's own folder has none."""
    return stem + found[1] if (found := _ENDING.fullmatch(file)) and not file.endswith("bpw") else file


def sizes_of(record: Record, names: Iterable[str]) -> list[Row]:
    """Results that list no sizes are of one, which is among the files of those names or is the folder itself."""
    if "sizes" in record or not found_types(record.get("findings", [])):
        return record.get("sizes", [])
    ending = f".{record['recipe'].get('format', DEFAULT_FORMAT)}"
    row = {"file": next((name for name in sorted(names) if name.endswith(ending)), "."), "described": True}
    scores = ((score_name_parts(name), score["value"]) for name, score in record.get("scores", {}).items())
    measured = next(({"kl": value, "text": text} for (metric, text), value in scores if metric == KL), {})
    return [row | {"bytes": record["savings"]["bytes"]["after"]} | measured]


def files_section(record: Record, sizes: list[Row], place: Place) -> str:
    parts, kind = [table_to_markdown(sizes_table(sizes))], format_of(record)
    if sizes[1:]:
        described = (f" The rest of this card is about {row['file']}." for row in sizes if row.get("described"))
        parts.append(escape(recommendation(sizes) + "".join(described)))
    return "\n\n".join(
        filter(None, [*parts, kind.card_text(place, recommended(sizes), record["stock"]) if kind else ""])
    )
