"""The records that an edited checkpoint carries: its recipe, results and report."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from headshear.checkpoints.configs import load_config
from headshear.checkpoints.contents import ignoring
from headshear.checkpoints.origin import Origin, origin_of
from headshear.checkpoints.weight_files import stored_size, weights_at_hand
from headshear.data.turns import is_chat_model
from headshear.evaluate.evaluation import Evaluation
from headshear.formats.type_maps import found_types
from headshear.jobs.models import original_record
from headshear.jobs.savings import savings_of, size_change
from headshear.models import Model, Sizes, Tokenizer, is_stock, layer_settings, skeleton
from headshear.publishing.card import write_card
from headshear.publishing.card_base import base_record
from headshear.publishing.card_files import format_of
from headshear.publishing.model_report import model_report
from headshear.recipes.applying import history_of, write_model
from headshear.recipes.schema import RECIPE_VERSION, Recipe
from headshear.reports.result import Result
from headshear.reports.sizes import recommended
from headshear.reports.verdict import KL, verdict_of
from headshear.system.errors import InputError, Warnings, kept_warnings, warn, warnings_record
from headshear.system.files.yaml_files import to_yaml


def _whole_recipe(recipes: list[Recipe], origin: Origin | None) -> dict[str, Any]:
    """One recipe for everything applied since loading."""
    last = recipes[-1] if recipes else Recipe(version=RECIPE_VERSION, edits=[], evaluate=[])
    # Only a stage that read text has its hash. The others used the model's own, or none.
    calibrations = {recipe.calibration for recipe in recipes if recipe.calibration.sha256}
    if len(calibrations) > 1 or any(recipe.recover for recipe in recipes[:-1]):
        warn(
            "The edits used several calibration texts or recoveries. recipe.yaml holds one, so a rerun will differ.",
            public=True,
        )
    update = {
        "model": origin.name if origin else None,
        "revision": origin.revision if origin else None,
        "calibration": next((r.calibration for r in reversed(recipes) if r.calibration.sha256), last.calibration),
        "edits": [edit for recipe in recipes for edit in recipe.edits],
    }
    return last.model_copy(update=update).portable()


def _source_bytes(origin: Origin, parameters: int) -> int | None:
    """None where the model did not come from safetensors files that are still there."""
    try:
        config = load_config(origin.folder.absolute(), ignored=ignoring())[0]
    except InputError:
        return None
    # A model that was loaded with `subfolder=` bears the name of the folder above, which may hold another.
    files = weights_at_hand(origin) if sum(Sizes.of(skeleton(config)).parts.values()) == parameters else []
    return sum(file.stat().st_size for file in files) or None


def edit_record(model: Model, tokenizer: Tokenizer, folder: Path, size: int = -1) -> dict[str, Any]:
    """What was done to `model`, which has been written to `folder`. A quantised one is described in that size."""
    history, origin, savings = history_of(model), origin_of(model), savings_of(model, size)
    written = savings["bytes"]["after"] if history.quantized else stored_size(Origin(str(folder)))[1]
    if origin is not None and (before := _source_bytes(origin, savings["parameters"]["before"])):
        savings["file_bytes"] = size_change(before, written)
    last = [{"type": "quantize", **history.quantized[size].findings}] if history.quantized else history.findings[-1:]
    return {
        "model": original_record(origin) if origin else None,
        "base": base_record(origin),
        "stock": is_stock(model),
        "chat": is_chat_model(tokenizer),
        "savings": savings,
        "recipe": _whole_recipe(history.recipes, origin),
        "calibration_read": history.read,
        "findings": [*history.findings[:-1], *last],
        "plan": layer_settings(model),
        "warnings": history.warnings,
    }


@dataclass
class Written:
    """One size of a model, or its only form."""

    # Its file or folder.
    place: Path
    record: dict[str, Any]
    evaluation: Evaluation | None = None
    # What is known of it in its runtime, as a sentence.
    runtime: str | None = None

    def row(self, folder: Path) -> dict[str, Any]:
        found = self.record["findings"][-1]
        row = {"file": self.place.relative_to(folder).as_posix(), "bytes": found["file_bytes"]}
        row |= {key: found[key] for key in ("bits_per_weight", "memory_bytes", "context", "cache_bits") if key in found}
        row |= {"predicted_kl": found["estimated_kl_of_rounding"]} | ({"runtime": self.runtime} if self.runtime else {})
        return row | (divergence_of(self.evaluation) if self.evaluation else {})


def divergence_of(evaluation: Evaluation) -> dict[str, Any]:
    """From the original, on the first text that was scored."""
    scores = evaluation.scores()
    for details in (own.details for own in evaluation.measurements if "top_token_agreement" in own.details):
        kl = scores[f"{KL} ({details['text']})"]["value"]
        return {"kl": max(0.0, kl), "top_token_agreement": details["top_token_agreement"], "text": details["text"]}
    return {}


def write_sizes(model: Model, tokenizer: Tokenizer, folder: Path) -> list[Written]:
    places = write_model(model, tokenizer, folder)
    return [Written(place, edit_record(model, tokenizer, folder, size)) for size, place in enumerate(places)]


def _with_sizes(folder: Path, command: str, sizes: list[Written], warnings: Warnings) -> tuple[Written, dict[str, Any]]:
    """The size that the records describe, and what they say of all."""
    if not found_types(sizes[0].record["findings"]):
        return sizes[0], {}
    kind, rows = format_of(sizes[0].record), [size.row(folder) for size in sizes]
    (best := recommended(rows))["described"] = True
    for size, row in zip(sizes, rows, strict=True):
        row |= {"scores": size.evaluation.scores()} if size.evaluation and sizes[1:] else {}
        if size.place != folder and size.place.is_dir():
            write_records(size.place, command, [size], warnings)
    for name, text in (kind.pointing_to(folder, best["file"]) if kind else {}).items():
        (folder / name).write_text(text, encoding="utf-8")
    side = [name for name in (kind.side_files if kind else ()) if (folder / name).exists()]
    return sizes[rows.index(best)], {"sizes": rows, "side_files": side}


def write_records(
    folder: Path, command: str, sizes: list[Written], warnings: Warnings | None = None, **more: Any
) -> Result:
    """`more` are further sections of the results."""
    described, listing = _with_sizes(folder, command, sizes, warnings or {})
    record, evaluation = described.record | listing | more, described.evaluation
    given = kept_warnings() | record["warnings"] | dict.fromkeys(record["base"].get("warnings", [])) | (warnings or {})
    record = {"command": command} | record | (evaluation.results() if evaluation else {}) | warnings_record(given)
    record["verdict"] = verdict_of(record)
    (folder / "recipe.yaml").write_text(to_yaml(record["recipe"]), encoding="utf-8")
    write_card(folder, record)
    return Result(command, record, model_report(record, evaluation.sections() if evaluation else [])).write(folder)
