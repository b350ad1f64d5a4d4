"""The sizes of a quantised model as a table and a chart, which of them to recommend, and llama.cpp's beside them."""

import math
from collections.abc import Sequence
from typing import Any

from headshear.reports.blocks import Block, Cell, Chart, Series, Table, Text
from headshear.system import shown_size

Row = dict[str, Any]
# A rule of thumb of ours: below this KL divergence, answers are hard to tell from the original's.
GOOD_ENOUGH = 0.05
# Two sizes within this share count as equal, and two divergences within that one.
SAME_SIZE, _SAME_LOSS = 0.02, 0.05


def _loss(row: Row) -> float:
    return row["kl"] if "kl" in row else row.get("predicted_kl", math.inf)


def recommended(sizes: Sequence[Row]) -> Row:
    """The smallest that is good enough, or else the best."""
    return min(sizes, key=lambda row: (max(_loss(row), GOOD_ENOUGH), row["bytes"]))


def recommendation(sizes: Sequence[Row]) -> str:
    best = recommended(sizes)
    why = (
        f"the smallest whose KL divergence is under {GOOD_ENOUGH}"
        if _loss(best) <= GOOD_ENOUGH
        else "the one that loses least"
    )
    return f"Take {best['file']} if it fits: it is {why}."


def _kl(row: Row) -> Cell:
    if "kl" in row:
        return f"{row['kl']:.3g}"
    return f"{row['predicted_kl']:.2g}, predicted" if "predicted_kl" in row else None


def _agreement(row: Row) -> Cell:
    return f"{row['top_token_agreement']:.1%}" if "top_token_agreement" in row else None


def _shared(sizes: Sequence[Row], key: str) -> Any:
    """The value of that key, if all rows that have it agree."""
    return next(iter(found)) if len(found := {row[key] for row in sizes if key in row}) == 1 else None


def _memory(row: Row, names_context: bool) -> Cell:
    if "memory_bytes" not in row:
        return None
    at = f" at {row['context']:,} tokens" if names_context else ""
    return shown_size(row["memory_bytes"]) + at + (", 8-bit cache" if row["cache_bits"] == 8 else "")


def sizes_table(sizes: Sequence[Row]) -> Table:
    context, text = _shared(sizes, "context"), _shared(sizes, "text")

    def cells(row: Row) -> list[Cell]:
        name = "this folder" if row["file"] == "." else row["file"]
        loss = f"{_kl(row)} on {row['text']}" if "text" in row and not text else _kl(row)
        bits = f"{row['bits_per_weight']:.2f}" if "bits_per_weight" in row else None
        return [name, shown_size(row["bytes"]), bits, _memory(row, not context), loss, _agreement(row)]

    notes = [
        f"Memory counts the weights, the KV cache at {context:,} tokens and the runtime's buffers." if context else ""
    ]
    notes += [f"KL divergence and agreement compare the next token with the original's, on {text}." if text else ""]
    columns = ["File", "Size", "Bits a weight", "Memory needed", "KL", "Top-token agreement"]
    return Table("Files", columns, [*map(cells, sizes)], " ".join(filter(None, notes)))


def _peer_loss(peers: Sequence[Row], size: int) -> tuple[float, str] | None:
    """What llama.cpp's files lose at that size, and how that is known."""
    nearest = min(peers, key=lambda peer: abs(peer["bytes"] - size))
    if abs(nearest["bytes"] / size - 1) <= SAME_SIZE:
        return nearest["kl"], f"its {nearest['tag']}"
    low = max((peer for peer in peers if peer["bytes"] < size), key=lambda peer: peer["bytes"], default=None)
    high = min((peer for peer in peers if peer["bytes"] > size), key=lambda peer: peer["bytes"], default=None)
    if low is None or high is None:
        return None
    share = (size - low["bytes"]) / (high["bytes"] - low["bytes"])
    return low["kl"] ** (1 - share) * high["kl"] ** share, f"between its {low['tag']} and {high['tag']}"


def _standing(row: Row, peers: Sequence[Row]) -> str:
    at = f"At {shown_size(row['bytes'])} headshear"
    if (found := _peer_loss(peers, row["bytes"])) is None:
        near = min(peers, key=lambda peer: abs(peer["bytes"] - row["bytes"]))
        theirs = f"{near['tag']}, takes {shown_size(near['bytes'])} and has {near['kl']:.2g}"
        return f"{at} has a KL of {row['kl']:.2g}. llama.cpp has no file of that size: its nearest, {theirs}."
    ratio = max(row["kl"], 1e-9) / max(found[0], 1e-9)
    standing = "ahead of" if ratio < 1 - _SAME_LOSS else "behind" if ratio > 1 + _SAME_LOSS else "no better than"
    return f"{at} is {standing} llama.cpp, with a KL of {row['kl']:.2g} against {found[0]:.2g} ({found[1]})."


def comparison(sizes: Sequence[Row], peers: Sequence[Row]) -> str:
    return " ".join(_standing(row, peers) for row in sizes)


def size_blocks(sizes: Sequence[Row], peers: Sequence[Row]) -> list[Block]:
    def curve(name: str, rows: Sequence[Row], labels: list[str] | None) -> Series:
        return Series(name, [row["bytes"] / 1e6 for row in rows], [max(row["kl"], 1e-6) for row in rows], labels=labels)

    blocks: list[Block] = [sizes_table(sizes), *[Text(recommendation(sizes))] * (len(sizes) > 1)]
    curves = [curve("headshear", measured, None)] if (measured := [row for row in sizes if "kl" in row]) else []
    if peers:
        rows = [[peer["tag"], shown_size(peer["bytes"]), _kl(peer), _agreement(peer)] for peer in peers]
        note = "Made with llama-imatrix on the same calibration text, and scored in the same way."
        blocks.append(Table("llama.cpp's own files", ["Type", "Size", "KL", "Top-token agreement"], rows, note))
        curves.append(curve("llama.cpp", peers, [peer["tag"] for peer in peers]))
    chart = Chart("Size against loss", "file size (MB)", "KL to the original (nats)", curves, log_y=True)
    return [*blocks, *[chart] * (len(measured) + len(peers) > 1)]
