"""Reports as Markdown in which users' text stays text."""

import re

from headshear.reports.blocks import Report, Table, Text, format_cell, numeric_columns

_SYNTAX = re.compile(
    r"""
    [\\`*\[\]|~$\#!@{}]
    | (?<![^\W_])_ | _(?![^\W_])        # An underscore inside a word is no emphasis.
    | :(?=//) | (?<=www)\.              # Bare addresses would become links.
    | ^[-+=](?=[-=\s]|$)                # A list item, a rule or a heading's underline.
    """,
    re.VERBOSE | re.IGNORECASE,
)


def escape(text: str) -> str:
    """`text` on one line, safe in a paragraph, a heading or a table's cell."""
    text = _SYNTAX.sub(r"\\\g<0>", " ".join(text.split()))
    text = re.sub(r"^(\d+)([.)])(?=\s|$)", r"\1\\\2", text)
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def fenced(code: str, language: str = "") -> str:
    """A code block whose fence is longer than any run of backticks in it."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    return f"{fence}{language}\n{code.rstrip()}\n{fence}"


def table_to_markdown(table: Table) -> str:
    """The table and its note, without its title or a final newline."""
    rows = [
        [escape(name) for name in table.columns],
        ["---:" if numeric else "---" for numeric in numeric_columns(table)],
        *([escape(format_cell(cell)) for cell in row] for row in table.rows),
    ]
    grid = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    return f"{grid}\n\n{escape(table.note)}" if table.note else grid


def to_markdown(report: Report) -> str:
    """The report's tables and text. Its charts are for the page."""
    parts = [f"# {escape(report.title)}", escape(report.subtitle)]
    for section in (*report.opening(), *report.sections):
        blocks = [block for block in section.blocks if isinstance(block, Table | Text)]
        parts += [f"## {escape(section.title)}"] if blocks else []
        for block in blocks:
            if isinstance(block, Table):
                parts += [f"### {escape(block.title)}"] if block.title != section.title else []
                parts.append(table_to_markdown(block))
            elif block.kind == "code":
                parts.append(fenced(block.text))
            else:
                parts.append(("> **Warning.** " if block.kind == "warning" else "") + escape(block.text))
    return "\n\n".join(parts) + "\n"
