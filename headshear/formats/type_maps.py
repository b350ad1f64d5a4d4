"""Which block type each matrix of a quantised model has."""

import re
from collections import Counter

from headshear.formats.registry import FORMATS
from headshear.reports.blocks import Block, Cell, HeatMap, Table

_BITS = {kind.name: kind.bits for format in FORMATS.built_in.values() for kind in format.types}
_IN_A_LAYER = re.compile(r"(?:.*\.)?(?:layers|blk|h)\.(\d+)\.(?:\w+\.(?!weight$))?(.+?)(?:\.weight)?")


def type_counts(types: dict[str, str]) -> str:
    return ", ".join(f"{name} {count}" for name, count in Counter(types.values()).most_common())


def type_blocks(types: dict[str, str], suffix: str = "") -> list[Block]:
    """`types` is by parameter name."""
    layers: dict[int, dict[str, str]] = {}
    summary: list[list[Cell]] = []
    for name, kind in types.items():
        if found := _IN_A_LAYER.fullmatch(name):
            layers.setdefault(int(found[1]), {})[found[2]] = kind
        else:
            summary.append([name.removesuffix(".weight"), kind])
    parts = list(dict.fromkeys(part for layer in layers.values() for part in layer))
    summary += [[part, type_counts({str(i): row[part] for i, row in layers.items() if part in row})] for part in parts]
    bits = [[_BITS.get(row.get(part, "")) for row in layers.values()] for part in parts]
    rows: list[list[Cell]] = [[index, *map(row.get, parts)] for index, row in layers.items()]
    note = "Scales included. Grey marks a matrix that has none of headshear's block types, or that a layer lacks."
    maps = [HeatMap(f"Bits a weight{suffix}", "layer", "matrix", bits, note, y_ticks=parts)]
    return [
        Table(f"Types{suffix}", ["Matrix", "Type, and in how many layers"], summary, detail=bool(suffix)),
        *(maps if any(map(any, bits)) else []),
        Table(f"The type of every matrix{suffix}", ["Layer", *parts], rows, detail=True),
    ]


def found_types(findings: list[dict[str, object]]) -> dict[str, str]:
    """Those that a run's quantize edit chose, if it had one."""
    types = next((found.get("types") for found in findings if found["type"] == "quantize"), None)
    return types if isinstance(types, dict) else {}
