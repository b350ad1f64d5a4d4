"""How a recipe asks for its last stage: rounding every matrix to the block type that suits it, within a size."""

import re
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PlainValidator, TypeAdapter, ValidationError, model_validator

from headshear.admission.edits import admit
from headshear.calibration.calibrator import Calibrator
from headshear.calibration.options import Calibration
from headshear.compress.quantize.block_types import BlockType
from headshear.compress.quantize.budgets import best_in_memory, memory_of, smallest_within
from headshear.compress.quantize.container import Container
from headshear.compress.quantize.needs import quantizing_needs
from headshear.compress.quantize.pruning import Pruning
from headshear.compress.quantize.result import QuantizedModel
from headshear.compress.quantize.stage import Quantizing
from headshear.compress.quantize.storage import Storage, weights_in
from headshear.compress.quantize.tags import WIDTHS
from headshear.data.planting import LONG_CONTEXT
from headshear.editors.base import Stage
from headshear.execution.workload import Needs, Workload
from headshear.models import Model, dimensions
from headshear.system import Count, InputError, Several, shown_size, suggest, warn
from headshear.system.sizes import parse_size, size_text

_BUDGETS = ("size", "bits", "memory", "max_kl")
_MOST_FILES = 32
# About how many files are tried for a `max_kl`.
_TRIES = 4


def _one_or_several(values: list[Any]) -> Any:
    if not 0 < len(values := list(dict.fromkeys(values))) <= _MOST_FILES:
        raise ValueError(f"it lists {len(values)} files. Give from 1 to {_MOST_FILES}.")
    return values if values[1:] else values[0]


def _valid_size(value: Any) -> str:
    if (name := str(value).strip().upper()) in WIDTHS:
        return name
    if re.fullmatch(r"I?Q[0-9]\w*", name):
        raise ValueError(f"{value!r} is not a file of llama.cpp's. {suggest(name, WIDTHS)}")
    parse_size(value)
    return value.strip()


def _valid_sizes(value: Any) -> Any:
    if isinstance(value, str) and re.search(r"(^|,)\s*[0-9]+,[0-9]", value):
        raise ValueError(f"{value!r} has a number without a unit. Write a point in a size, as in 4.5GB,6GB.")
    listed = value.split(",") if isinstance(value, str) else value if isinstance(value, list | tuple) else [value]
    return _one_or_several([*map(_valid_size, listed)])


def _valid_bits(value: Any) -> Any:
    try:
        return _one_or_several(
            TypeAdapter(Several[Annotated[float, Field(gt=0, le=32, strict=True)]]).validate_python(value)
        )
    except ValidationError:
        raise ValueError(
            f"got {value!r}, but each must be a number above 0 and at most 32. Write 4.5, or 3,4."
        ) from None


def _valid_memory(value: Any) -> str:
    parse_size(value)
    return value


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] * (value is not None)


def _valid_type(value: Any) -> str:
    if mix := re.fullmatch(r"(Q[2-6]_K)_(XL|[SML])", str(value).upper()):
        raise ValueError(
            f"{value!r} is one of llama.cpp's mixes, and headshear chooses its own. Give that file's size as the "
            f"budget and leave the types open, or ask for the block type {mix[1]}."
        )
    return str(value).upper()


class Quantize(Stage):
    """The best file of at most `size`, of at most `bits` a weight, or that runs in `memory` at `context` tokens.

    Or the smallest whose KL divergence on held-out text is within `max_kl`. Several sizes or bits give a file each.
    `types` restricts the block types, and a single one needs no budget.
    With `narrow`, MLPs may lose neurons where that costs less than fewer bits.
    With `finish`, errors are compensated below 4 bits a weight, and scales and norms are distilled below 3.4.
    It ends a recipe's edits, and the recipe's `format` says what is written.
    """

    effect = "Each matrix rounded to a block type, with error feedback"
    budget_options = _BUDGETS

    type: Literal["quantize"] = "quantize"
    size: Annotated[str | list[str], PlainValidator(_valid_sizes)] | None = None
    bits: Annotated[float | list[float], PlainValidator(_valid_bits)] | None = None
    memory: Annotated[str, PlainValidator(_valid_memory)] | None = None
    max_kl: Annotated[float, Field(gt=0)] | None = None
    # By default 4,096, or the model's own length if that is less.
    context: Annotated[Count, Field(le=2**24)] | None = None
    prefer: Literal["quality", "speed"] = "quality"
    types: Several[Annotated[str, PlainValidator(_valid_type)]] | None = None
    narrow: bool = False
    finish: bool = True

    @model_validator(mode="after")
    def _one_budget(self) -> Self:
        if (given := [name for name in _BUDGETS if getattr(self, name)])[1:]:
            raise ValueError(f"`{given[0]}` and `{given[1]}` are both budgets. Give one of them.")
        if not (given or len(self.types or ()) == 1):
            raise ValueError(
                "there is no budget. Give `size`, as in 92MB, `bits`, as in 4.5, `memory`, `max_kl` or a single type."
            )
        if self.narrow and (self.files > 1 or self.max_kl or self.memory):
            raise InputError("it chooses the MLPs' widths for one size. Give a single `size` or `bits`.", "narrow")
        return self

    @property
    def files(self) -> int:
        return len(_listed(self.size or self.bits)) or 1

    def require_one_file(self) -> None:
        if self.files > 1:
            raise InputError(
                f"it asks for {self.files} files, and here the model is scored or kept as one. Give one value.",
                "size" if self.size else "bits",
            )

    def check(self, model: Model) -> None:
        admit(model, self.type)

    def rough_bytes(self, parameters: int, types: tuple[BlockType, ...] = ()) -> list[int]:
        """About what each file will take at most, where no tokenizer is at hand to tell exactly."""
        alone = next((kind.bits for kind in types if [kind.name] == self.types), 8.5)
        budgets = _listed(self.size or self.memory or self.bits or alone)
        widths = (WIDTHS.get(own, own) for own in budgets)
        return [parse_size(own) if isinstance(own, str) else int(own * parameters / 8) for own in widths]

    def needs(self, load: Workload, calibration: Calibration) -> Needs:
        types = len(self.types or ()) or (15 if load.size.hidden % 256 == 0 else 5)
        finished = [8 * size / load.total for size in self.rough_bytes(load.total) if self.finish]
        needs = quantizing_needs(load, calibration, types, _TRIES if self.max_kl else self.files, finished)
        return replace(needs, is_bounded=not (self.narrow or self.max_kl))

    def require_types(self, format: str, types: tuple[BlockType, ...]) -> None:
        held = [kind.name for kind in types]
        if foreign := [name for name in self.types or () if name not in held]:
            raise InputError(f"{format} has no {foreign[0]}. {suggest(foreign[0], held)}", "types")

    def storage(self, model: Model, container: Container) -> Storage:
        storage = Storage(container, self.types)
        if not storage.smallest_types(model):
            blocks = min(kind.block for kind in container.types if kind.name in (self.types or [kind.name]))
            raise InputError(
                f"no matrix has a multiple of {blocks} columns, which a block needs. Allow others.", "types"
            )
        return storage

    def _context(self, model: Model) -> int:
        return self.context or min(LONG_CONTEXT, dimensions(model).context)

    def _require_room(self, model: Model, storage: Storage) -> None:
        container, context = storage.container, self._context(model)
        parts = container.memory(model, storage.smallest_types(model), context, min(container.cache_bits))
        if not parts:
            raise InputError(f"what a runtime takes for {container.name} is not known. Give a `size`.", "memory")
        if sum(parts.values()) > parse_size(self.memory):
            listed = "; ".join(f"{name} {shown_size(size)}" for name, size in parts.items() if size)
            raise InputError(
                f"{self.memory} is too little at a context of {context:,} tokens. The least is "
                f"{size_text(sum(parts.values()))} ({listed}). Give more, or a shorter `context`.",
                "memory",
            )

    def _limit(self, model: Model, storage: Storage, budget: str | float) -> int:
        if isinstance(budget, str):
            limit = storage.container.named_bytes(model, budget) if budget in WIDTHS else parse_size(budget)
        else:
            limit = storage.bytes_at(model, budget)
        if limit >= (floor := storage.least_bytes(model)):
            return limit
        if limit >= (least := Pruning(model, storage).least_bytes()) and self.narrow:
            return limit
        per_bit, overhead = sum(map(weights_in, storage.groups(model))) / 8, storage.bytes_at(model, 0)

        def shown(size: int) -> str:
            return f"{(size - overhead) / per_bit + 0.00501:.2f} bits" if self.bits else size_text(size)

        raise InputError(
            f"{budget} is less than this model can take as {storage.container.name}. "
            f"The least is {shown(floor)} by rounding"
            + (f", or {shown(least)} with `narrow`, which removes MLP neurons" if least < floor else "")
            + ". Ask for more.",
            "bits" if self.bits else "size",
        )

    def file_limits(self, model: Model, storage: Storage) -> list[int]:
        """The bytes that each file may take, rising. Refuses a budget that cannot be met, even from a skeleton."""
        if self.prefer == "speed" and not storage.container.seconds:
            raise InputError(f"the speeds of {storage.container.name}'s types are not known. Leave it out.", "prefer")
        if self.memory:
            self._require_room(model, storage)
        limits = {self._limit(model, storage, budget) for budget in _listed(self.size or self.bits)}
        return sorted(limits) or [storage.least_bytes(model)]

    def quantized(self, stage: Quantizing, limits: list[int], calibrator: Calibrator) -> list[QuantizedModel]:
        model, context, cache_bits = stage.model, self._context(stage.model), 16
        if self.max_kl:
            found = [smallest_within(stage, self.max_kl, calibrator.unseen(model))]
        elif self.memory:
            types, cache_bits = best_in_memory(stage, parse_size(self.memory), context)
            found = [stage.rounded(types)]
        else:
            # Budgets that are close may come to the same file.
            found = [*map(stage.rounded, {tuple(own.items()): own for own in map(stage.types, limits)}.values())]
        for quantized in found:
            if not quantized.types:
                warn("The budget leaves room for every matrix as it is, so none was rounded.", public=True)
            if memory := memory_of(model, stage.storage, quantized.types, context, cache_bits):
                quantized.findings.update(memory_bytes=memory, context=context, cache_bits=cache_bits)
        if self.context and self.context > (declared := dimensions(model).context):
            warn(f"The context of {context:,} tokens exceeds the {declared:,} that the model declares.", public=True)
        return found
