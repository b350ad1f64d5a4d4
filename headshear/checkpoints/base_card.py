"""The facts that a model takes over from the metadata of its base model's card."""

import re
from typing import Any

from huggingface_hub.repocard import REGEX_YAML_BLOCK

from headshear.checkpoints.origin import Origin
from headshear.checkpoints.side_files import CARD, LICENCE
from headshear.system import InputError, warn
from headshear.system.files.reading import read_small_text
from headshear.system.files.yaml_files import parse_yaml

TAG = "headshear"
MAX_TEXT_CHARACTERS = 2**26
_IDENTIFIER = r"\w[\w.+-]{0,95}"
# A value of any other shape could be a local path, or make the Hub refuse the card.
_SHAPES = {
    "license": _IDENTIFIER,
    "license_name": _IDENTIFIER,
    "license_link": rf"https?://\S{{1,500}}|(?i:{LICENCE.pattern})",
    "language": _IDENTIFIER,
    "base_model": f"{_IDENTIFIER}(/{_IDENTIFIER})?",
}


def card_values(origin: Origin) -> dict[str, Any]:
    """A broken card is not worth losing a finished edit for, so it only draws a warning."""
    try:
        if (path := origin.at_hand(CARD)) is None:
            return {}
        block = REGEX_YAML_BLOCK.search(read_small_text(path, MAX_TEXT_CHARACTERS))
        # Our own reader, for which the language `no` is text.
        values = parse_yaml(block[2], CARD) if block else None
    except InputError as error:
        warn(f"The card of {origin.name} could not be read, so the new card names no licence. {error}")
        return {}
    return values if isinstance(values, dict) else {}


def _well_shaped(value: Any, shape: str) -> Any:
    if isinstance(value, list):
        return [item for item in value if isinstance(item, str) and re.fullmatch(shape, item)]
    return value if isinstance(value, str) and re.fullmatch(shape, value) else None


def is_tagged(values: dict[str, Any]) -> bool:
    return isinstance(values.get("tags"), list) and TAG in values["tags"]


def inherited_metadata(origin: Origin) -> dict[str, Any]:
    """Its licence, languages and base model, in the Hub's keys."""
    found = card_values(origin)
    # A folder has no name on the Hub. Only a card that we wrote is known to point to the model it was made from.
    if not origin.is_local:
        found["base_model"] = origin.location
    elif origin.merged_into and not origin.merged_into.is_local:
        found["base_model"] = origin.merged_into.location
    elif not is_tagged(found):
        found.pop("base_model", None)
    metadata = {key: value for key, shape in _SHAPES.items() if (value := _well_shaped(found.get(key), shape))}
    if "license" in found and "license" not in metadata:
        warn(f"The licence in the card of {origin.name} is not a Hub identifier, so the new card names none.")
    return metadata
