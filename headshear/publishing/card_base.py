"""What a model card says of the base model: its licence, and the edits that it already had."""

from typing import Any

from headshear.checkpoints.base_card import card_values, inherited_metadata, is_tagged
from headshear.checkpoints.json_files import read_json_object
from headshear.checkpoints.origin import Origin
from headshear.checkpoints.side_files import CARD
from headshear.models.changes.settings import SETTINGS
from headshear.publishing.public_record import public_recipe
from headshear.system import warn
from headshear.system.files.ownership import own_results

# The Hub's own word for a licence that could not be found out.
UNKNOWN = "unknown"


def _gaps(origin: Origin) -> list[str]:
    """What could not be had of the base's card and side files."""
    advice = "Check its terms, and add its licence files before you share the model."
    if not origin.folder.is_dir():
        return [f"The base model's folder is no longer there, so its licence is unknown. {advice}"]
    if not origin.faults and (origin.is_local or origin.listing):
        return []
    names = ", ".join(origin.faults) if origin.listing else "the list of files"
    faults = "".join(f" ({fault})" for fault in dict.fromkeys(origin.faults.values()))
    return [f"The Hub did not supply {names} of {origin.name}{faults}, so the output may lack side files. {advice}"]


def steps_of(recipe: dict[str, Any]) -> list[dict[str, Any]]:
    return [*recipe.get("edits", []), *([{"type": "recover", **recipe["recover"]}] if recipe.get("recover") else [])]


def _lineage(origin: Origin, settings: dict[str, Any]) -> dict[str, Any]:
    """Every step since the unedited model, and that model's parameters where they are known."""
    if "savings" not in (results := own_results(origin.folder)):
        # Saved by `save_pretrained`, so that only what the edits left in the layers is known.
        held = dict.fromkeys(key for layer in settings.get("layers", []) for key in layer)
        return {"steps": [{"type": SETTINGS[key].label} for key in held]}
    earlier = results.get("base") or {}
    parameters = earlier.get("parameters") if earlier.get("edited") else results["savings"]["parameters"]["before"]
    steps = [*earlier.get("steps", []), *steps_of(public_recipe(results.get("recipe", {})))]
    return {"steps": steps, "parameters": parameters}


def base_record(origin: Origin | None) -> dict[str, Any]:
    """Whether and how the base was itself edited, and the Hub metadata that a model made from it inherits.

    Call it once the licences have been copied, which is the last try at fetching them.
    """
    if origin is None:
        return {"edited": False, "metadata": {}, "warnings": []}
    metadata, config = inherited_metadata(origin), origin.at_hand("config.json")
    settings = read_json_object(config).get("headshear", {}) if config else {}
    lineage = _lineage(origin, settings)
    if CARD in origin.faults or not origin.folder.is_dir():
        metadata["license"] = UNKNOWN
    for message in (gaps := _gaps(origin)):
        warn(message)
    edited = bool(lineage["steps"]) or is_tagged(card_values(origin))
    form = {"quantised_as": origin.quantised_as, "adapter": origin.merged_into is not None}
    record = {"edited": edited, "metadata": metadata, "warnings": gaps} | (lineage if edited else {})
    return record | {key: value for key, value in form.items() if value}
