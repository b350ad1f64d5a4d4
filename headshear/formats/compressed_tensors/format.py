"""A `pack-quantized` folder for transformers, within vLLM's rules."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, ClassVar, Literal

from headshear.checkpoints.contents import Ignored, require_one_model
from headshear.checkpoints.origin import Origin
from headshear.checkpoints.weight_files import weight_files
from headshear.checkpoints.writing import write_all_but_weights
from headshear.compress.quantize.block_types import BlockType, QuantizedMatrix
from headshear.compress.quantize.container import Container
from headshear.compress.quantize.matrices import FUSED
from headshear.compress.quantize.result import QuantizedModel
from headshear.formats.base import Format, Place
from headshear.formats.compressed_tensors import reading
from headshear.formats.compressed_tensors.shards import GROUP_TYPES, Layout, code_bits
from headshear.models import (
    Experts,
    Model,
    Plan,
    Tokenizer,
    all_experts,
    as_shape,
    family_name,
    installed,
    is_stock,
    layer_settings,
)
from headshear.models.changes.settings import settings_in
from headshear.models.compat import as_stored
from headshear.runtime.families import stock_type
from headshear.system import InputError

NAME = reading.NAME
_EXPERTS = r"re:.*\.experts\.\d+\.\w+$"


def _require_storable(model: Model, name: str, matrix: QuantizedMatrix) -> None:
    kind, shape = matrix.kind, matrix.codes.shape
    if kind.name not in (names := [other.name for other in GROUP_TYPES]):
        raise InputError(f"{NAME} cannot hold {name} as {kind.name}. Use one of: {', '.join(names)}.", "format")
    if shape != (wanted := as_shape(model, name)):
        raise InputError(f"{name} was rounded as {list(shape)}, but is {list(wanted)}. Round it again.", "format")
    if model.get_parameter(name) is model.get_input_embeddings().weight:
        raise InputError(f"transformers cannot load a packed embedding. Leave {name} unrounded.", "format")


def _has_cpu_kernel(kind: BlockType, is_expert: bool) -> bool:
    """In vLLM 0.32."""
    return code_bits(kind) == 4 and not (is_expert and kind.group == 32)


def _require_one_scheme(layout: Layout) -> None:
    for first, *others in FUSED:
        for owner in (name.removesuffix(f"{first}.weight") for name in layout.tensors if f".{first}.weight" in name):
            names = {part: f"{owner}{part}.weight" for part in (first, *others)}
            kinds = {part: layout.types.get(name) for part, name in names.items() if name in layout.tensors}
            if len(set(kinds.values())) > 1:
                found = ", ".join(f"{part} is {kind.name if kind else 'unrounded'}" for part, kind in kinds.items())
                raise InputError(
                    f"in {owner[:-1]}, {found}. vLLM runs them as one matrix: give them one type.", "format"
                )


def _stacks(model: Model) -> dict[str, Experts]:
    """By the names of their parameters."""
    names = {module: name for name, module in model.named_modules()}
    return {f"{names[own.module]}.{matrix}": own for own in all_experts(model) for matrix in own.matrices}


def _stacked_in_files(model: Model) -> bool:
    """Other families' files have a matrix for each expert, which transformers stacks as it loads them."""
    stacks = {name: model.get_parameter(name).to("meta") for name in itertools.islice(_stacks(model), 2)}
    return any(tensor.ndim == 3 for tensor in as_stored(model, stacks).values())


def _require_one_expert_type(layout: Layout) -> None:
    kinds = {layout.types.get(name) for name in layout.stacks}
    if layout.types and (len(kinds) > 1 or None in kinds):
        raise InputError(f"transformers loads a {NAME} folder only if all experts are rounded, to one type.", "format")


@contextmanager
def _as_written(model: Model, names: Iterable[str]) -> Iterator[dict[str, tuple[str, slice]]]:
    """The model in the form of its files, and for each matrix there, the rounded one and the rows that it is."""
    places, stacks, plan = {name: (name, slice(None)) for name in names}, _stacks(model), Plan()
    for name, experts in stacks.items() if places and _stacked_in_files(model) else ():
        plan.add(experts.layer.index, {"experts": experts.path}, {})
        (owner, _, matrix), rows = name.rpartition("."), as_shape(model, name)[0] // experts.count
        kind = ("first", "second")[experts.matrices.index(matrix)]
        for expert in range(experts.count) if places.pop(name, None) else ():
            places[f"{owner}.{kind}.{expert}.weight"] = name, slice(expert * rows, (expert + 1) * rows)
    with installed(model, plan) if plan.settings else nullcontext():
        yield places


def _file_bytes(model: Model, types: Mapping[str, BlockType]) -> int:
    with _as_written(model, types) as places:
        return Layout(model, {name: types[whole] for name, (whole, _) in places.items()}).file_bytes()


def _target(layout: Layout, name: str) -> str:
    """How both runtimes find the module of this weight."""
    if name == layout.output and stock_type(layout.model.config) == "gpt_neox":
        # transformers and vLLM name it differently.
        return "re:(lm_head|embed_out)$"
    return name.removesuffix(".weight")


def _quantization_config(layout: Layout) -> dict[str, Any]:
    from compressed_tensors import CompressionFormat, __version__
    from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme

    targets = defaultdict(list)
    # transformers takes the experts' scheme from the first group that has a pattern with that word.
    for name, kind in layout.types.items():
        targets[code_bits(kind), kind.group].append(_EXPERTS if name in layout.stacks else _target(layout, name))
    packed = CompressionFormat.pack_quantized.value
    groups = {
        f"W{bits}G{group}": QuantizationScheme(
            targets=sorted(set(names)),
            weights=QuantizationArgs(num_bits=bits, type="int", symmetric=True, strategy="group", group_size=group),
            format=packed,
        )
        for (bits, group), names in sorted(targets.items())
    }
    embedding = layout.model.get_input_embeddings().weight
    matrices = {name for name, tensor in layout.tensors.items() if tensor.ndim == 2 and tensor is not embedding}
    matrices = {name for name in matrices if name.endswith(".weight")}
    # Older releases of vLLM refuse a linear layer that is neither a target nor ignored.
    ignore = sorted(_target(layout, name) for name in (matrices | {layout.output}) - layout.types.keys())
    config = QuantizationConfig(config_groups=groups, format=packed, quantization_status="compressed", ignore=ignore)
    return config.model_dump(mode="json") | {"version": __version__}


class CompressedTensors(Format):
    """With `custom_code` the folder may hold layer settings, and then needs `trust_remote_code=True`."""

    types: ClassVar[tuple[BlockType, ...]] = GROUP_TYPES
    is_checkpoint: ClassVar[bool] = True
    library: ClassVar[str] = "transformers"

    format: Literal["compressed-tensors"] = "compressed-tensors"
    custom_code: bool | None = None

    def check(self, model: Model, tokenizer: Tokenizer | None, is_edited: bool = False) -> None:
        if not self.custom_code and _stacked_in_files(model):
            raise InputError(
                f"a {family_name(model)} checkpoint keeps its experts in stacks, which transformers cannot "
                f"load from a {NAME} folder. Pass --custom-code for one that holds them apart.",
                "format",
            )
        if not self.custom_code and (found := settings_in(layer_settings(model))):
            raise InputError(
                f"the model has the layer settings {', '.join(setting.key for setting in found)}, which a "
                f"stock {NAME} folder cannot hold. Pass --custom-code for one that runs in transformers alone.",
                "format",
            )

    def container(self, model: Model, tokenizer: Tokenizer) -> Container:
        return Container(
            NAME,
            self.types,
            _file_bytes,
            # transformers fails on a packed embedding, and neither it nor vLLM can tie one to the LM head.
            rounds_embeddings=False,
            fuses_projections=True,
            uneven_mlps=bool(self.custom_code),
            one_expert_type=not _stacked_in_files(model),
            is_portable=_has_cpu_kernel,
        )

    def write(self, quantized: QuantizedModel, tokenizer: Tokenizer, folder: Path) -> list[Path]:
        model, rounded = quantized.model, quantized.matrices
        self.check(model, tokenizer)
        if unknown := rounded.keys() - dict(model.named_parameters()).keys():
            raise InputError(f"the model has no {min(unknown)}. Use the names of model.named_parameters().", "format")
        for name, matrix in rounded.items():
            _require_storable(model, name, matrix)
        with _as_written(model, rounded) as places:
            rounded = {name: rounded[whole].rows(rows) for name, (whole, rows) in places.items()}
            layout = Layout(model, {name: matrix.kind for name, matrix in rounded.items()})
            _require_one_expert_type(layout)
            if is_stock(model):
                _require_one_scheme(layout)
            folder.mkdir(parents=True, exist_ok=True)
            layout.write(rounded, quantized.rescaled, folder)
            # Where the size leaves room for every matrix as it is, the folder is a plain checkpoint.
            extra = {"quantization_config": _quantization_config(layout)} if rounded else None
            write_all_but_weights(model, tokenizer, folder, extra)
        return weight_files(Origin(str(folder.absolute())))

    def verify(self, origin: Origin, model: Model, tokenizer: Tokenizer) -> str:
        if not is_stock(model):
            return "It needs its own code, so vLLM cannot load it."
        kinds, stacks = {kind.name: kind for kind in GROUP_TYPES}, _stacks(model)
        rounded = {(own, name in stacks) for name, own in self.tensor_types(origin).items() if own in kinds}
        lacking = [f"{own}{' experts' * expert}" for own, expert in rounded if not _has_cpu_kernel(kinds[own], expert)]
        if lacking:
            return f"vLLM takes it on a GPU only, as its CPU back end has no kernel for {' or '.join(sorted(lacking))}."
        needed = " with AMX" if any(expert for _, expert in rounded) else " with AVX-512" * bool(rounded)
        return f"vLLM takes it on a GPU, and on a CPU{needed}."

    @classmethod
    def card_text(cls, place: Place, size: dict[str, Any], is_stock: bool) -> str:
        is_whole = place.repository and size["file"] == "."
        named = f"{place.repository}{f' --revision {place.revision}' * bool(place.revision)}"
        in_vllm = f"In vLLM:\n\n```sh\nvllm serve {named if is_whole else place.path(size['file'])}\n```\n\n" * is_stock
        return (
            f"{in_vllm}transformers needs the `compressed-tensors` package for it, and expands the weights in memory."
        )

    @classmethod
    def find(cls, origin: Origin) -> Origin | None:
        return origin if origin.at_hand("config.json") and reading.is_compressed(origin) else None

    @classmethod
    def read_config(cls, origin: Origin, ignored: Ignored = frozenset()) -> Any:
        config = reading.read_config(origin)
        require_one_model(origin, reading.stored_config(origin), ignored)
        return config

    read_model = staticmethod(reading.read_model)
    read_tensors = staticmethod(reading.read_tensors)
    tensor_types = staticmethod(reading.tensor_types)
