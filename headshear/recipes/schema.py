"""The recipe: everything that decides a result, as strict data."""

import os
from typing import Annotated, Any, Final, Literal, Self

from pydantic import Field, SerializeAsAny, model_serializer, model_validator
from torch import nn

from headshear.calibration.options import Calibration
from headshear.compress.recovery.distillation import Recover
from headshear.editors import EDITS, Edit, Quantize
from headshear.editors.base import Stage
from headshear.evaluate.registry import TASKS
from headshear.evaluate.task import Task
from headshear.evaluate.tasks.perplexity import Perplexity
from headshear.formats.base import Format
from headshear.formats.registry import DEFAULT_FORMAT, FORMATS
from headshear.models import Model, layers_of
from headshear.system import InputError, expanded, local_path, suggest
from headshear.system.options import Compute, Location, Options, Precision, Seed, parse, parse_tagged

RECIPE_VERSION: Final = 1


class Recipe(Options):
    version: Literal[1]
    model: Location | None = None
    revision: str | None = None
    seed: Seed = 0
    dtype: Precision = "auto"
    calibration: Calibration = Calibration()
    edits: list[SerializeAsAny[Edit]]
    # The last stage. As data, it ends the list of edits, and its format's options are keys of the recipe itself.
    quantize: Quantize | None = None
    format: SerializeAsAny[Format] | None = None
    recover: Recover | None = None
    evaluate: list[SerializeAsAny[Task]] = Field(default_factory=lambda: list[Task]([Perplexity()]))
    # Dotted keys, and the values that `headshear sweep` tries for each.
    sweep: dict[str, Annotated[list[Any], Field(min_length=1)]] | None = None

    @property
    def stages(self) -> list[Stage]:
        return [*self.edits, *filter(None, [self.quantize])]

    @model_serializer(mode="wrap")
    def _as_written(self, plain: Any) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for key, value in plain(self).items():
            if key == "quantize":
                values["edits"] += [value] * bool(value)
            else:
                values |= (value or {}) if key == "format" else {key: value}
        return values

    def for_model(self, model: Model, is_chat: bool) -> "Recipe":
        """With the calibration's defaults filled in. The model may be a skeleton."""
        parts = {part for edit in self.edits for part in edit.parts()}
        only_qk = parts <= {"qk"} and not (self.recover or self.quantize)
        widths = [layer.shape(part)[1] for layer in layers_of(model) for part in parts if layer.has(part)]
        if self.quantize:
            widths += [module.in_features for module in model.modules() if isinstance(module, nn.Linear)]
        calibration = self.calibration.for_job(model, is_chat, only_qk, max(widths, default=0))
        is_named = "text" in self.calibration.model_fields_set
        edits = [edit if is_named else edit.for_default_text(model) for edit in self.edits]
        return self.model_copy(update={"calibration": calibration, "edits": edits})

    @model_validator(mode="after")
    def _scored_as_written(self) -> Self:
        if self.quantize and any(task.task == "cost" for task in self.evaluate):
            raise InputError("cost would time the weights expanded. Time the output in its own runtime.", "evaluate")
        return self

    def compute(self, batch_size: int | None = None) -> Compute:
        return parse(Compute, {"dtype": self.dtype, "seed": self.seed, "batch_size": batch_size})

    def portable(self) -> dict[str, Any]:
        """The recipe as plain data, with each local path cut to its last name."""
        values = self.model_dump(mode="json", exclude_none=True)
        # From the objects, since a class of the caller's own has no name to be looked up by.
        steps: list[Stage | Task] = [*self.stages, *self.evaluate]
        pairs = zip(steps, [*values["edits"], *values["evaluate"]], strict=True)
        own = [(data, key) for step, data in pairs for key in step.path_options if key in data]
        for owner, key in [*path_entries(values), *own]:
            owner[key] = _last_names(owner[key])
        return values


def _last_names(value: Any) -> Any:
    if isinstance(value, list):
        return [_last_names(item) for item in value]
    return local_path(value).absolute().name if isinstance(value, str) and os.path.exists(expanded(value)) else value


def _format_name(values: dict[str, Any]) -> str:
    return str(values.get("format") or DEFAULT_FORMAT).strip().lower().replace("_", "-")


def _format_paths(values: dict[str, Any]) -> set[str]:
    names = {*FORMATS.built_in, _format_name(values)}
    return {key for name in names if name in FORMATS for key in FORMATS[name].path_options}


def path_entries(values: dict[str, Any]) -> list[tuple[dict[str, Any], str]]:
    """Each (mapping, key) of a recipe's plain data that may hold a local path."""
    entries = [
        (values, "model"),
        (values.get("calibration"), "text"),
        *((values, key) for key in _format_paths(values)),
    ]
    lists: dict[str, tuple[str, Any]] = {"edits": ("type", EDITS), "evaluate": ("task", TASKS)}
    for section, (tag, kinds) in lists.items():
        for item in values[section] if isinstance(values.get(section), list) else []:
            if isinstance(item, dict) and str(item.get(tag)) in kinds:
                entries += [(item, key) for key in kinds[item[tag]].path_options]
                entries.append((item.get("heads"), "file"))
    return [(owner, key) for owner, key in entries if isinstance(owner, dict) and key in owner]


def path_keys(values: dict[str, Any]) -> set[str]:
    """The names of the keys that may hold a local path, under the edits and tasks that a recipe mentions."""
    kinds = [kinds[name] for kinds in (EDITS, TASKS) for name in kinds if repr(name) in repr(values)]
    return {"model", "text", *_format_paths(values)}.union(*(kind.path_options for kind in kinds))


def _format(values: dict[str, Any]) -> Format | None:
    """Takes the format's keys out of a recipe's data."""
    name, given = _format_name(values), values.pop("format", None)
    if not isinstance(given, Format) and name not in FORMATS:
        raise InputError(f"{given!r} is unknown. {suggest(name, FORMATS)}", "format")
    kind = type(given) if isinstance(given, Format) else FORMATS[name]
    owners = {key: other for other, one in (FORMATS.built_in | {name: kind}).items() for key in one.model_fields}
    options = {key: value for key in owners if (value := values.pop(key, None)) not in (None, False)}
    if not values.get("quantize"):
        for key in ["format"] * bool(given) or options:
            raise InputError("it is for quantised weights. Give --size or --bits, or add a quantize edit.", key)
        return None
    for key in options.keys() - kind.model_fields.keys():
        raise InputError(f"it is an option of format {owners[key]}. Use that, or leave it out.", key)
    return given if isinstance(given, Format) else parse(kind, options)


def parse_recipe(values: dict[str, Any]) -> Recipe:
    version = values.get("version")
    if isinstance(version, int) and version > RECIPE_VERSION:
        raise InputError(
            f"{version} is newer than this headshear, which reads {RECIPE_VERSION}. Upgrade it.", "version"
        )
    if "quantize" in values:
        raise InputError("it is written as the last of the edits, as in {type: quantize, size: 92MB}.", "quantize")
    values = dict(values)
    if isinstance(values.get("edits"), list):
        values["edits"] = [parse_tagged(EDITS, "type", edit, f"edits[{i}]") for i, edit in enumerate(values["edits"])]
        if any(isinstance(edit, Quantize) for edit in values["edits"][:-1]):
            raise InputError("a later edit would undo the rounding of quantize. Make it the last edit.", "edits")
        if values["edits"] and isinstance(values["edits"][-1], Quantize):
            values["quantize"] = values["edits"].pop()
    values["format"] = output = _format(values)
    if output and isinstance(values.get("edits"), list):
        values["edits"] = [edit.for_runtime(output.runtime) for edit in values["edits"]]
    if isinstance(values.get("evaluate"), list):
        values["evaluate"] = [
            parse_tagged(TASKS, "task", t, f"evaluate[{i}]") for i, t in enumerate(values["evaluate"])
        ]
    return parse(Recipe, values)
