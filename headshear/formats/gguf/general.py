"""What a file says of its model: the name, licence, base model and sampling. None of it is of this machine."""

import re
from typing import Any

from gguf import GGUFValue, GGUFValueType

from headshear.checkpoints.base_card import inherited_metadata
from headshear.checkpoints.origin import origin_of
from headshear.checkpoints.side_files import fetch_side_files
from headshear.models import Model

# By the keys of generation_config.json.
_SAMPLING = {"temperature": "temp", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
_SAMPLING |= {"repetition_penalty": "penalty_repeat"}


def _as_list(value: Any) -> list[str]:
    return value if isinstance(value, list) else [value] * bool(value)


def file_stem(model: Model) -> str:
    origin = origin_of(model)
    last = origin.name.rstrip("/").rpartition("/")[2].removesuffix(".gguf") if origin else ""
    return re.sub(r"[^A-Za-z0-9._-]+", "-", last)[:100].strip(".-") or "model"


def sampling_of(model: Model) -> dict[str, float]:
    given = {key: getattr(getattr(model, "generation_config", None), key, None) for key in _SAMPLING}
    return {key: (int if key == "top_k" else float)(own) for key, own in given.items() if isinstance(own, int | float)}


def _sampling(model: Model) -> dict[str, Any]:
    return {
        f"general.sampling.{_SAMPLING[key]}": GGUFValue(value, GGUFValueType.INT32) if key == "top_k" else value
        for key, value in sampling_of(model).items()
    }


def general_fields(model: Model) -> dict[str, Any]:
    if origin := origin_of(model):
        fetch_side_files(origin)
    card = inherited_metadata(origin) if origin else {}
    bases = _as_list(card.get("base_model"))
    # llama.cpp tokenizes differently where it finds "phi3" or "phi-3" in the name.
    name = re.sub("(?i)(phi)-?3", r"\1 3", bases[0].rpartition("/")[2]) if bases else "model"
    fields: dict[str, Any] = {"general.type": "model", "general.name": name}
    for key in ("license", "license_name", "license_link"):
        fields[f"general.{key.replace('_', '.')}"] = ",".join(_as_list(card.get(key))) or None
    fields |= {
        "general.languages": _as_list(card.get("language")) or None,
        "general.base_model.count": len(bases) or None,
    }
    for index, base in enumerate(bases):
        owner, _, own_name = base.rpartition("/")
        described = {"name": own_name, "organization": owner or None, "repo_url": f"https://huggingface.co/{base}"}
        fields |= {f"general.base_model.{index}.{key}": value for key, value in described.items()}
    return fields | _sampling(model)
