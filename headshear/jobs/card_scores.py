"""`eval --update-card`: adding an evaluation to the results and the card of the folder that it measured."""

import os
from pathlib import Path
from typing import Any

from headshear.checkpoints.contents import checkpoint_digest
from headshear.checkpoints.side_files import CARD
from headshear.checkpoints.weight_files import weight_files
from headshear.jobs.models import Checkpoint, LiveModel, ModelSource, QuantizedCheckpoint, find_model
from headshear.publishing.card_update import read_card, updated_card
from headshear.recipes.applying import history_of
from headshear.reports.result import RESULTS_FORMAT, Result, keeping
from headshear.reports.verdict import score_name_parts, verdict_of
from headshear.system import log
from headshear.system.errors import InputError, kept_warnings, warnings_record
from headshear.system.files.ownership import RESULTS_FILE, earlier_output, own_results
from headshear.system.files.writing import staged_file, to_json

Record = dict[str, Any]


def card_folder(source: ModelSource) -> Path:
    """The folder whose card can be updated, or a refusal before any work."""
    is_local = source.origin is not None and source.origin.is_local and not isinstance(source, LiveModel)
    folder = source.origin.folder if source.origin and is_local else None
    folder = folder.parent if folder and folder.is_file() else folder
    record = own_results(folder) if folder else {}
    if not (folder and (folder / CARD).is_file() and "savings" in record and earlier_output(folder)[0] == "model"):
        raise InputError(
            f"{source.name} is not a local folder with the {CARD} and {RESULTS_FILE} that compress, run "
            "or export wrote. Give such a folder, or write the scores elsewhere with -o.",
            "update_card",
        )
    if (found := record.get("format")) != RESULTS_FORMAT:
        raise InputError(f"{folder / RESULTS_FILE} has format {found!r}. Upgrade headshear.", "update_card")
    weights = source.format.weight_files(source.files) if isinstance(source, QuantizedCheckpoint) else []
    for stranger in {file.name for file in weights}.difference(record.get("files", [])):
        raise InputError(f"the card in {folder} is not about {stranger}. Write its scores with -o.", "update_card")
    if weights and weights[0].name in (row["file"] for row in record.get("sizes", []) if not row.get("described")):
        raise InputError(f"the card's scores are of another size than {weights[0].name}. Use -o.", "update_card")
    if not os.access(folder, os.W_OK):
        raise InputError(f"{folder} cannot be written. Change its permissions, or copy it.", "update_card")
    read_card(folder)
    return folder


def _is_original(given: ModelSource, original: Record, parameters: int) -> bool:
    if isinstance(given, QuantizedCheckpoint) or (isinstance(given, LiveModel) and history_of(given.model).recipes):
        return False
    if not original.get("digest"):
        # All that there is to go by, where the original's files were gone or the results are from before digests.
        names = (name.rpartition("/")[2] for name in (given.name, original["name"]))
        return len(set(names)) == 1 and sum(given.sizes().parts.values()) == parameters
    if isinstance(given, Checkpoint):
        weight_files(given.origin)
    return given.origin is not None and checkpoint_digest(given.origin) == original["digest"]


def card_baseline(folder: Path, given: ModelSource | None, ignored: frozenset[str]) -> ModelSource | None:
    """The model that the card calls the original. One from the Hub is found again."""
    if (original := (record := own_results(folder)).get("model")) is None:
        return given
    if given is None and not original["local"]:
        log.info("Comparing with %s, as the card does.", original["name"])
        return find_model(original["name"], revision=original["revision"], ignored=ignored)
    if given is not None and not _is_original(given, original, record["savings"]["parameters"]["before"]):
        raise InputError(
            f"the card compares with {original['name']}, and {given.name} has other weights or settings. "
            "Give that very model, or leave --update-card out.",
            "baseline",
        )
    return given


def _subject(task: Record) -> tuple[Any, ...]:
    return task["task"], *(str(task.get(key)) for key in ("text", "prompts", "tasks"))


def _merged(record: Record, new: Record) -> Record:
    """A score replaces one of its name, unless only the old one was compared with the original."""
    scores, tasks = dict(record.get("scores", {})), record.get("tasks", [])
    keeps_pairs = False
    for name, score in new["scores"].items():
        if "baseline" in scores.get(name, {}) and "baseline" not in score:
            (metric, source), keeps_pairs = score_name_parts(name), True
            name, score = f"{metric}, unpaired" + f" ({source})" * bool(source), score | {"headline": False}
        scores[name] = score
    replaced = set() if keeps_pairs else set(map(_subject, new["tasks"]))
    merged = record | {"scores": scores, "tasks": [*(t for t in tasks if _subject(t) not in replaced), *new["tasks"]]}
    for key, added in warnings_record(kept_warnings()).items():
        merged |= {key: list(dict.fromkeys([*record[key], *added]))} if key in record else {}
    return merged | {"verdict": verdict_of(merged)}


def add_scores(folder: Path, result: Result) -> None:
    record = _merged(own_results(folder), result.values)
    with keeping(result, folder), staged_file(folder / CARD) as card, staged_file(folder / RESULTS_FILE) as results:
        for path, name, text in ((card, CARD, updated_card(folder, record)), (results, RESULTS_FILE, to_json(record))):
            path.write_text(text, encoding="utf-8")
            path.chmod((folder / name).stat().st_mode)
    log.info("Added the scores to %s and %s.", folder / CARD, RESULTS_FILE)
