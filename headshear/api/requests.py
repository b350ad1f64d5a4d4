"""From what a caller passes to what a job takes."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, ParamSpec

from headshear.api.flags import ModelFlags, ReadingFlags, ScaleFlags
from headshear.data.given import as_text, with_texts
from headshear.editors import EDITS
from headshear.evaluate.registry import TASKS
from headshear.jobs.job import Job
from headshear.jobs.models import LiveModel, ModelSource, find_model
from headshear.jobs.sweeps.commands import local_paths
from headshear.models import Model, Tokenizer
from headshear.recipes.overrides import overridden
from headshear.recipes.reading import read_recipe
from headshear.recipes.schema import RECIPE_VERSION
from headshear.reports.result import Result
from headshear.system import Compute, InputError, Options, PathLike, keeping_warnings, parse, suggest

ModelLike = Model | PathLike
RecipeLike = PathLike | Mapping[str, Any] | Sequence[Any]


Arguments = ParamSpec("Arguments")


def keeps_warnings(command: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Every warning that the command gives is also in its result, and in what it writes."""

    @functools.wraps(command)
    def run(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        with keeping_warnings(apart=True):
            return command(*arguments, **options).with_warnings()

    return run


def given(**values: Any) -> dict[str, Any]:
    """The values that were set. The rest keep the defaults of the options that they fill."""
    return {name: value for name, value in values.items() if value is not None}


@dataclass(frozen=True)
class Request:
    shared: ScaleFlags
    # The options that are the command's own.
    own: dict[str, Any]
    tokenizer: Tokenizer | None

    @classmethod
    def of(cls, options: dict[str, Any], tokenizer: Tokenizer | None = None, *, streams: bool = True) -> "Request":
        names = (ScaleFlags if streams else ModelFlags).model_fields
        options = given(**options)
        shared = parse(ScaleFlags, {name: value for name, value in options.items() if name in names})
        return cls(shared, {name: value for name, value in options.items() if name not in names}, tokenizer)

    def reading(self) -> tuple["Request", Job]:
        """For a command that scores files, which takes the options of their format apart from its own."""
        flags = parse(ReadingFlags, {name: own for name, own in self.own.items() if name in ReadingFlags.model_fields})
        own = {name: value for name, value in self.own.items() if name not in ReadingFlags.model_fields}
        return replace(self, own=own), replace(self.job, reading=flags.given())

    def without_own(self) -> "Request":
        for name in self.own:
            raise InputError(f"{name}: there is no such option. {suggest(name, ScaleFlags.model_fields)}")
        return self

    @property
    def job(self) -> Job:
        values = self.shared.model_dump(include={field.name for field in fields(Job)})
        return replace(Job(**values), output=Path(self.shared.output) if self.shared.output else None)

    @property
    def compute(self) -> Compute:
        return parse(Compute, self.shared.model_dump(include=set(Compute.model_fields), exclude_none=True))

    def model(self, model: ModelLike) -> ModelSource:
        return find_model(model, self.tokenizer, self.shared.revision, self.job.ignored)

    def other_model(self, model: ModelLike) -> ModelSource:
        """One in memory shares the first model's tokenizer."""
        return find_model(
            model, None if isinstance(model, str | os.PathLike) else self.tokenizer, ignored=self.job.ignored
        )

    def baseline(self, model: ModelLike | None) -> ModelSource | None:
        return None if model is None else self.other_model(model)

    def fixed(self, model: ModelLike | None, overrides: Mapping[str, Any] | None) -> dict[str, Any]:
        """The recipe's keys that the call itself sets."""
        if not isinstance(overrides, Mapping | None):
            raise InputError(f'overrides: got {overrides!r}, not a mapping. Write {{"edits.0.remove": 0.25}}.')
        name = os.fspath(model) if isinstance(model, str | os.PathLike) else None
        shared = self.shared.model_dump(include={"revision", "seed", "dtype"}, exclude_none=True)
        return ({} if model is None else {"model": name}) | plain(with_texts(overrides or {}, as_text)) | shared

    def recipe(
        self, recipe: RecipeLike, model: ModelLike | None, overrides: Mapping[str, Any] | None
    ) -> tuple[dict[str, Any], Job]:
        """The recipe's plain data, and the job that runs it."""
        # Another model does not have the recorded one's revision.
        changes = ({} if model is None else {"revision": None}) | self.fixed(model, overrides)
        if isinstance(recipe, str | os.PathLike):
            values, files = read_recipe(os.fspath(recipe), changes), [recipe]
        else:
            values, files = plain(with_texts(recipe if isinstance(recipe, Mapping) else {"edits": recipe}, as_text)), []
            values = overridden({"version": RECIPE_VERSION} | values, changes)
        source = None if model is None or isinstance(model, str | os.PathLike) else self.model(model)
        assert source is None or isinstance(source, LiveModel)
        return values, replace(self.job, inputs=(*files, *local_paths(values).values()), live=source)


def plain(value: Any) -> Any:
    """Options objects and paths as the data that a recipe file would hold. A class with no entry point has none."""
    if isinstance(value, Options):
        tag = next((kinds.tag for kinds in (EDITS, TASKS) if kinds.holds(value)), None)
        if tag is None and {"type", "task", "format"} & type(value).model_fields.keys():
            return value
        names = [name for name in type(value).model_fields if name == tag or name in value.model_fields_set]
        return {name: plain(getattr(value, name)) for name in names}
    if isinstance(value, Mapping):
        return {key: plain(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [plain(part) for part in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value
