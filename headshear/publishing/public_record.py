"""The part of a model's results that may leave the machine, built up from fields that are known to be safe.

Numbers and headshear's own words are safe. A user's texts, prompts, file names and answers are not, and nor is any
string that a plug-in supplies.
"""

import re
from collections.abc import Collection
from typing import Any

from headshear.data.sources import NAMES, names_hub_data_set
from headshear.editors import EDITS
from headshear.evaluate.tasks.chat.prompts import built_in_prompts
from headshear.publishing.card_files import renamed
from headshear.reports.verdict import score_name_parts, verdict_of

Record = dict[str, Any]
# Stands for a string that is left out of a recipe.
WITHHELD = "not-published"
_OWN_WORDS = re.compile(r"chat|none|background \d+|(grid|ring):[\dx]+|[\d.,]+ tokens|strict-match|flexible-extract")
_AROUND_A_TEXT = re.compile(r"^(second half of |)(.+?)(, [\d,]+ tokens|)$", re.DOTALL)
_AS_THEY_ARE = ("format", "command", "versions", "base", "stock", "chat", "savings", "plan", "side_files")
_OF_AN_EXPORT = ("export_format", "kl_to_source", "notes")
_OF_A_SCORE = ("value", "interval", "n", "better", "headline", "unedited", "baseline", "change", "label", "partial")


def _is_numeric(value: Any) -> bool:
    return all(map(_is_numeric, value)) if isinstance(value, list) else isinstance(value, int | float | None)


def _numbers(values: Record, words: Collection[str] = ()) -> Record:
    """Its numbers, and what stands under the keys in `words`."""
    return {key: value for key, value in values.items() if key in words or _is_numeric(value)}


def _is_public_name(name: Any) -> bool:
    """Records hold a local text by its last name alone, so one with a slash is the Hub's."""
    return isinstance(name, str) and (name in NAMES or names_hub_data_set(name) or bool(_OWN_WORDS.fullmatch(name)))


def _step(step: Record, tag: str) -> Record:
    """An edit or a task. Every option of a built-in edit is a number, a selection or one of a few words."""
    if tag == "type" and step[tag] in EDITS.built_in:
        return step
    safe = _numbers(step, (tag, "code_metric", *["tasks"] * ("include_path" not in step)))
    safe |= {key: step[key] for key in ("text", "graph") if _is_public_name(step.get(key))}
    return {key: safe.get(key, WITHHELD) for key in step}


def public_recipe(recipe: Record, model: Record | None = None) -> Record:
    """`model` is the record of its model, which is named only if it is the Hub's."""
    public = _numbers(recipe, ("dtype", "format", "recover"))
    if model and not model["local"]:
        public |= {key: recipe[key] for key in ("model", "revision") if key in recipe}
    if calibration := recipe.get("calibration"):
        text = calibration.get("text", NAMES[0])
        is_public = text in NAMES or (_is_public_name(text) and "sha256" in calibration)
        public["calibration"] = {"text": text if is_public else WITHHELD} | _numbers(calibration)
    for section, tag in (("edits", "type"), ("evaluate", "task")):
        public |= {section: [_step(step, tag) for step in recipe[section]]} if section in recipe else {}
    return {key: public[key] for key in recipe if key in public}


class _Aliases(dict[str, str]):
    """Numbers the user's own inputs, so that two scores on one text still read as such."""

    def __missing__(self, name: str) -> str:
        self[name] = f"own data {len(self) + 1}"
        return self[name]


def _scores(record: Record, scores: Record, aliases: _Aliases) -> Record:
    tasks = [*record.get("tasks", []), *record.get("recipe", {}).get("evaluate", [])]
    has_own_tasks = any(task.get("include_path") for task in tasks)

    def public_name(name: str) -> str:
        metric, source = score_name_parts(name)
        owner, slash, rest = metric.partition("/")
        if slash and has_own_tasks and not owner.startswith("longbench"):
            metric = f"{aliases[owner]}/{rest}"
        if source.startswith("chat, "):
            return f"{metric} (chat, {aliases[source]})"
        before, text, after = _AROUND_A_TEXT.split(source)[1:4] if source else ("", "", "")
        return f"{metric} ({before}{text if _is_public_name(text) else aliases[text]}{after})" if source else metric

    def public_score(score: Record) -> Record:
        tail: Record = {"tail": _numbers(score["tail"]) | {"worst": []}} if "tail" in score else {}
        return {key: score[key] for key in _OF_A_SCORE if key in score} | tail

    return {public_name(name): public_score(score) for name, score in scores.items()}


def _ablated(record: Record, edit: Record, aliases: _Aliases) -> Record:
    public = {"type": edit["type"]}
    for side in ("alone", "without", "within"):
        savings = {key: value for key, value in edit[side].items() if key == "savings"}
        public[side] = savings | {"scores": _scores(record, edit[side]["scores"], aliases)}
    return public


def _task(details: Record) -> Record:
    public = _numbers(details, ("task", "dtype", "code_metric"))
    if _is_public_name(details.get("text")):
        public["text"] = details["text"]
    if details["task"] == "chat" and details["prompts"] == "chat":
        public["answers"] = [row for row in details["answers"] if row["prompt"] in built_in_prompts()]
    return public


def _finding(found: Record) -> Record:
    is_ours = found["type"] in EDITS.built_in
    return _numbers(found, ("type", "format", "types", "limits", "reshaped") if is_ours else ("type",))


def public_sizes(sizes: list[Record], model: Record | None, aliases: _Aliases | None = None) -> list[Record]:
    """A file may bear the name of the user's folder."""

    def public(row: Record) -> Record:
        names = {"file": row["file"] if model and not model["local"] else renamed(row["file"], "*")}
        if aliases is not None and "text" in row and not _is_public_name(row["text"]):
            names["text"] = aliases[row["text"]]
        return _numbers(row, ("runtime", "text")) | names

    return [*map(public, sizes)]


def public_record(record: Record) -> Record:
    """`record` is the content of a model's results.json, and so is what is returned."""
    public = {key: record[key] for key in (*_AS_THEY_ARE, *_OF_AN_EXPORT) if key in record}
    model = record["model"]
    public["model"] = model and ({"name": "A model", "revision": None, "local": True} if model["local"] else model)
    if model and "sizes" in record:
        # By this a later size is known to be of the same model.
        public["model"] = public["model"] | {"digest": model.get("digest")}
    if "recipe" in record:
        public["recipe"] = public_recipe(record["recipe"], model)
        public["findings"] = [*map(_finding, record["findings"])]
    public["scores"] = _scores(record, record.get("scores", {}), aliases := _Aliases())
    public["tasks"] = [*map(_task, record.get("tasks", []))]
    if "sizes" in record:
        public["sizes"] = public_sizes(record["sizes"], model, aliases)
        public["peers"] = [_numbers(peer, ("tag",)) for peer in record.get("peers", [])]
    if "ablation" in record:
        public["ablation"] = [_ablated(record, edit, aliases) for edit in record["ablation"]]
    public["warnings"] = public["public_warnings"] = record.get("public_warnings", [])
    return public | {"verdict": verdict_of(public)}
