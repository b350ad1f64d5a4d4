"""A chat task's answers side by side, from the data of results.json."""

import re
from collections.abc import Sequence
from typing import Any

from headshear.reports.blocks import Cell, Table
from headshear.reports.markdown import escape, fenced

Row = dict[str, Any]
_WORST_SHOWN, _SHOWN_CHARACTERS, _SHOWN_LINES = 2, 360, 8
_FEATURED, _FEATURED_CHARACTERS = 3, 600


def _cut(text: str, most: int | None) -> str:
    if most is None:
        return text
    lines = [line for line in text.split("\n") if line.strip()]
    start = "\n".join(lines[:_SHOWN_LINES])[:most]
    return start if start == "\n".join(lines) else f"{start.rstrip()} …"


def _cell(side: Row, most: int | None) -> str:
    faults = ["loops"] * side["loops"] + ["cut off"] * (not side["stops"])
    return f"[{', '.join(faults)}] " * bool(faults) + (_cut(side["answer"].strip(), most) or "[empty]")


def answers_table(
    title: str,
    rows: Sequence[Row],
    note: str = "",
    *,
    names: tuple[str, str] = ("Original", "Edited"),
    most: int | None = None,
    detail: bool = False,
) -> Table:
    """`most` limits the characters of each text."""
    paired = "original" in rows[0]
    cells: list[list[Cell]] = [
        [_cut(row["prompt"], most), *([_cell(row["original"], most)] if paired else []), _cell(row, most)]
        for row in rows
    ]
    return Table(title, ["Prompt", *(names if paired else ["Answer"])], cells, note, detail, prose=True)


def _damage(row: Row) -> tuple[bool, bool, float]:
    """Faults that the original has too are not the edit's."""
    original = row.get("original", {"loops": False, "stops": True})
    return row["loops"] and not original["loops"], original["stops"] and not row["stops"], row.get("kl", 0.0)


def answer_tables(details: dict[str, Any]) -> list[Table]:
    """A few answers to read, and then all of them for look-up."""
    ranked = sorted(details["answers"], key=_damage, reverse=True)
    decoding = f"Decoding is greedy, and ends at {details['max_new_tokens']:,} tokens."
    if len(ranked) <= _WORST_SHOWN + 1:
        return [answers_table("Answers", ranked, decoding)]
    shown = [ranked[max(_WORST_SHOWN, len(ranked) // 2)], *ranked[:_WORST_SHOWN]]
    note = f"A middling answer, then the {_WORST_SHOWN} worst of {len(ranked):,}. {decoding}"
    return [
        answers_table("Answers", shown, note, most=_SHOWN_CHARACTERS),
        answers_table(f"All {len(ranked):,} answers in full, the worst first", ranked, detail=True),
    ]


def _unfenced(paragraph: str) -> str:
    """It is code if a line opens an indented block that is no list."""
    if re.search(r"[:{]\n[ \t]+(?![-*] |\d+\. )\S", paragraph):
        return fenced(paragraph.strip("\n"))
    return "\n\n".join(map(escape, filter(str.strip, paragraph.split("\n"))))


def _quoted(text: str) -> str:
    """Markdown in which the model's code is code, and the rest is plain text."""
    cut = text if len(text) <= _FEATURED_CHARACTERS else f"{text[:_FEATURED_CHARACTERS].rstrip()} …"
    pieces = re.split(r"^[ \t]*```[\w+-]*[ \t]*$", cut, flags=re.MULTILINE)
    parts = [
        fenced(part.strip("\n")) if index % 2 else _unfenced(part)
        for index, piece in enumerate(pieces)
        for part in ([piece] if index % 2 else re.split(r"\n\n(?=\S)", piece))
        if part.strip()
    ]
    return "\n".join(f"> {line}".rstrip() for line in ("\n\n".join(parts) or "[empty]").splitlines())


def featured_answers(details: dict[str, Any]) -> str:
    """Markdown of those in the middle, when all are ranked by how far they are from the original's."""
    ranked = sorted(details["answers"], key=_damage)
    shown, parts = ranked[max(0, (len(ranked) - _FEATURED) // 2) :][:_FEATURED], []
    for row in shown:
        parts.append(f"**Prompt**\n\n{_quoted(row['prompt'])}")
        for name, side in (("The original", row.get("original")), ("This model", row)):
            parts += (
                [f"{name}{', cut off' * (not side['stops'])}:\n\n{_quoted(side['answer'].strip())}"] if side else []
            )
    note = f"These are {len(shown)} typical answers of {len(ranked):,}, decoded greedily. `report.html` has them all."
    return "\n\n".join([note, *parts])
