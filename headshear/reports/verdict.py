"""A run in two or three plain sentences, from the data of results.json: what it saved, what it cost, and a caution."""

import re
from typing import Any

from headshear.reports.blocks import Text, format_cell
from headshear.reports.sizes import comparison
from headshear.system import shown_size

Record = dict[str, Any]
_BUDGET_FLAGS = {
    "size": "a larger --size",
    "bits": "more --bits",
    "memory": "a larger --memory",
    "max_kl": "a lower --max-kl",
}
# Rules of thumb of ours. At these a model is likely damaged.
_PERPLEXITY_RATIO, _DIVERGENCE = 1.25, 0.25
_RISE_IN_FAULTS = {"answers that loop": 0.1, "answers that never stop": 0.2}
_FALL_IN_SCORE = 0.2
KL, _AGREEMENT = "KL to the original", "top-token agreement"
_MOST_CLAUSES = 3


def score_name_parts(name: str) -> tuple[str, str]:
    """A name such as "perplexity (wiki.test.raw)" as its metric and what that was measured on, which may be empty."""
    found = re.fullmatch(r"(.+?) \((.+)\)", name, re.DOTALL)
    return (found[1], found[2]) if found else (name, "")


def score_label(name: str, score: Record) -> str:
    """What every table, chart and card calls a score."""
    metric, source = score_name_parts(name)
    partial = f", partial: {score['partial']}" if score.get("partial") else ""
    return score.get("label", metric) + partial + f" ({source})" * bool(source)


def original_value(score: Record) -> float:
    """What the unedited model scored, or would by definition."""
    return score["baseline" if "baseline" in score else "unedited"]


def noise_note(change: Record) -> str:
    return {True: "within noise", None: "too few rows", False: ""}[change["within_noise"]]


def _listed(parts: list[str], word: str = "and") -> str:
    return parts[0] if len(parts) == 1 else f"{', '.join(parts[:-1])}, {word} {parts[-1]}"


def _change(size: Record) -> str:
    return f"from {shown_size(size['before'])} to {shown_size(size['after'])}"


def _saved(savings: Record) -> str:
    parameters, weights, cache = savings["parameters"], savings["bytes"], savings.get("cache_bytes", {})
    parts = []
    if round(share := weights["share_removed"], 3):
        parts.append(f"the weights go {_change(weights)} ({abs(share):.1%} {'less' if share > 0 else 'more'})")
    if parameters["share_removed"] > 0 and abs(parameters["share_removed"] - share) > 0.005:
        parts.append(f"{parameters['share_removed']:.1%} of the parameters are gone")
    if cache.get("share_removed", 0) > 0:
        parts.append(f"the KV cache at {cache['context']:,} tokens goes {_change(cache)}")
    return f"{(text := _listed(parts))[0].upper()}{text[1:]}." if parts else "The model keeps its size."


def leading_scores(scores: Record) -> Record:
    """The headline scores that were compared with the original's."""
    leading = {}
    for name, score in scores.items():
        # A suite speaks through its overall score: its parts have few rows each.
        is_part = (overall := f"{name.partition('/')[0]}/overall") in scores and name != overall
        if score["headline"] and not is_part and score.keys() & {"baseline", "unedited"}:
            leading[name] = score
    return leading


def _clause(metric: str, source: str, score: Record) -> str:
    notes = [f"partial: {score['partial']}"] if score.get("partial") else []
    if "change" in score and score["value"] != score["baseline"]:
        notes += filter(None, [noise_note(score["change"])])
    return _movement(metric, source, score) + f" ({'; '.join(notes)})" * bool(notes)


def _movement(metric: str, source: str, score: Record) -> str:
    before, after, on = (
        original_value(score),
        score["value"],
        f" on {source}" * bool(source),
    )
    if metric == "perplexity":
        if not (change := round(after / before - 1, 3)):
            return f"perplexity{on} is unchanged"
        return f"perplexity{on} {'rises' if change > 0 else 'falls'} by {abs(change):.1%}"
    if metric == KL:
        return f"the KL to the original{on} is {after:.2g} nats"
    if metric == _AGREEMENT:
        return f"in chat it picks the original's next token {after:.0%} of the time"
    if metric in _RISE_IN_FAULTS:
        fault = score.get("label", metric).removeprefix("answers that ").replace("answers cut", "are cut")
        return f"{after:.0%} of its answers {fault} (the original's: {before:.0%})"
    if metric.endswith("/overall"):
        metric = f"the overall {metric.removesuffix('/overall')} score"
    old, new = format_cell(before), format_cell(after)
    return f"{metric}{on} stays at {new}" if old == new else f"{metric}{on} goes from {old} to {new}"


def _is_alarming(metric: str, score: Record, divergence: float) -> bool:
    """`divergence` is the KL on the same text. It is 0 for like models, so it needs no number of rows to be trusted."""
    before, after = original_value(score), score["value"]
    if metric == KL:
        return after >= _DIVERGENCE
    is_real = "change" in score and score["change"]["within_noise"] is False
    if metric == "perplexity":
        return after >= _PERPLEXITY_RATIO * before and (is_real or divergence >= _DIVERGENCE / 2)
    if not is_real:
        return False
    if metric in _RISE_IN_FAULTS:
        return after - before >= _RISE_IN_FAULTS[metric]
    is_quality = score["better"] == "higher" and not re.search("speed|tokens/s|per second", metric)
    return is_quality and before > 0 and after <= (1 - _FALL_IN_SCORE) * before


def _advice(record: Record) -> list[str]:
    recipe = record.get("recipe", {})
    edits = {edit["type"] for edit in recipe.get("edits", [])}
    removes, place = edits & {"low_rank", "mlp_width"}, len(recipe.get("edits", [])) - 1
    # Each is spelled as the command that was run takes it.
    by_flags = record.get("command") in ("compress", "edit")
    size = {"compress": "--size", "edit": "compress --size"}.get(record.get("command", ""), "a quantize edit")
    deletes = any(
        edit["type"] == "top_n" and not (edit.get("renormalize") or edit.get("mean_value"))
        for edit in recipe.get("edits", [])
    )
    quantize: Record = next((edit for edit in recipe.get("edits", []) if edit["type"] == "quantize"), {})
    given = next((name for name in _BUDGET_FLAGS if quantize.get(name)), "size")
    more_text = "--samples, --seq-len" if by_flags else "calibration.samples, calibration.seq_len"
    tips = {
        f"giving the attention that top-N drops to the mean value ({'--mean-value' if by_flags else 'mean_value'})": (
            deletes
        ),
        f"calibrating on more text ({more_text})": any("too few" in text for text in record.get("warnings", [])),
        "removing less": removes or "window" in edits,
        _BUDGET_FLAGS[given] if by_flags else f"a larger budget in edits.{place}": "quantize" in edits,
        f"{size}, which saves more bytes for the same loss": removes and "quantize" not in edits,
        "--recover-steps 64" if by_flags else "recover.steps=64": removes and not recipe.get("recover"),
    }
    return [tip for tip, applies in tips.items() if applies][:_MOST_CLAUSES] or ["a milder edit"]


def _of_files(sizes: list[Record], peers: list[Record]) -> Record:
    """What there is to say of quantised files beyond that."""
    described = next((row for row in sizes if row.get("described")), {})
    found = {"runtime": described.get("runtime"), "comparison": peers and comparison(sizes, peers)}
    found["file"] = sizes[1:] and described and f"That is for {described['file']}, one of {len(sizes)} sizes."
    return {key: sentence for key, sentence in found.items() if sentence}


def verdict_of(record: Record) -> Record:
    """ "saved", "cost" and "caution", which is None unless the scores suggest damage."""
    parts = [(*score_name_parts(name), score) for name, score in leading_scores(record.get("scores", {})).items()]
    # A KL says little to most readers, and the rarer faults of answers matter only once they are alarming.
    plain = [_clause(*part) for part in parts if part[0] not in (KL, "answers that never stop")]
    cost = f"{(text := _listed(plain[: _MOST_CLAUSES + 1]))[0].upper()}{text[1:]}." if plain else None
    if cost is None and "kl_to_source" in record:
        cost = f"The copy's KL to its source is {record['kl_to_source']:.1g} nats on a short sample."
    divergences = {source: score["value"] for metric, source, score in parts if metric == KL}
    alarms = [part for part in parts if _is_alarming(part[0], part[2], divergences.get(part[1], 0.0))]
    alarms.sort(key=lambda part: (part[0] not in _RISE_IN_FAULTS, part[0] == KL))
    caution = None
    if alarms:
        caution = f"The model is likely damaged, since {_clause(*alarms[0])}: try {_listed(_advice(record), 'or')}."
    return {
        "saved": _saved(record["savings"]),
        "cost": cost or "Nothing was compared with the original, so the cost is unknown.",
        "caution": caution,
    } | _of_files(record.get("sizes", []), record.get("peers", []))


def verdict_blocks(verdict: Record) -> list[Text]:
    caution = [Text(f"Caution: {verdict['caution']}", "warning")] if verdict["caution"] else []
    first = " ".join(verdict[key] for key in ("saved", "cost", "file") if key in verdict)
    return [Text(first), *(Text(verdict[key]) for key in ("comparison", "runtime") if key in verdict), *caution]
