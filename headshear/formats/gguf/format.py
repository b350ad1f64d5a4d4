"""A model as one GGUF file, for llama.cpp."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import gguf
from pydantic import model_validator
from torch import Tensor

from headshear.checkpoints.contents import Ignored
from headshear.checkpoints.origin import Origin
from headshear.compress.quantize.block_types import BlockType
from headshear.compress.quantize.container import Container
from headshear.compress.quantize.result import QuantizedModel
from headshear.compress.quantize.tags import nearest_tag
from headshear.data.turns import ChatRules
from headshear.formats.base import Format, Place
from headshear.formats.gguf import checking, files, mapped_reading, ollama, pairing, reading, usage
from headshear.formats.gguf.architectures import held_hyperparameters, is_in_table, require_no_settings
from headshear.formats.gguf.block_types import GGUF_TYPES
from headshear.formats.gguf.container import GgufContainer
from headshear.formats.gguf.converter import WAY_TO_IT, Conversion, convert, find_script, has_towers
from headshear.formats.gguf.files import GgufFile
from headshear.formats.gguf.general import file_stem
from headshear.formats.gguf.locating import PROJECTOR, find_file, names_a_file
from headshear.formats.gguf.mapped import MappedLayout
from headshear.formats.gguf.rope import rope_fields
from headshear.formats.gguf.table import TableLayout
from headshear.formats.gguf.template import read_template, require_same_tokenizer, require_same_weights
from headshear.models import Model, Tokenizer, family_name
from headshear.models.costs import LLAMA_CPP
from headshear.system import InputError, Location, warn


def _write_projector(projector: GgufFile, path: Path) -> None:
    """Without what the converter says of where the model came from."""
    kept = (files.ARCHITECTURE, "general.type", "general.file_type", "general.quantization_version")
    fields = {key: own for key, own in projector.fields.items() if key in kept or not key.startswith("general.")}
    fields = {key: own for key, own in fields.items() if own.value != []}
    files.write_file(path, fields, [*projector.entries.values()], (own.numpy() for own in projector.data.values()))


class Gguf(Format):
    """`converter` is llama.cpp's convert_hf_to_gguf.py or its checkout, and `template` its output for this model."""

    types: ClassVar[tuple[BlockType, ...]] = GGUF_TYPES
    path_options: ClassVar[tuple[str, ...]] = ("template", "converter")
    runtime: ClassVar[str] = LLAMA_CPP
    streams: ClassVar[bool] = True
    side_files: ClassVar[tuple[str, ...]] = (PROJECTOR, *ollama.FILES)

    format: Literal["gguf"] = "gguf"
    template: Location | None = None
    converter: Location | None = None

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if self.template and self.converter:
            raise InputError("the converter makes its own. Leave one of the two out.", "template")
        return self

    @property
    def _template(self) -> GgufFile | None:
        return None if self.template is None else read_template(find_file(Origin(self.template), "template"))

    def _table(self, model: Model, tokenizer: Tokenizer | None) -> TableLayout | None:
        """The table's layout, if that is the one to write. Refuses a model that has none of either kind."""
        if is_in_table(model):
            # What llama.cpp would compute wrongly, it would from the converter's file too.
            rope_fields(held_hyperparameters(model))
            try:
                if not self.converter:
                    (table := TableLayout(self._template)).check(model, tokenizer)
                    return table
            except InputError:
                if self.template or not find_script(None):
                    raise
        require_no_settings(model)
        if template := self._template:
            if tokenizer is not None:
                require_same_tokenizer(template, model, tokenizer)
        elif not find_script(self.converter):
            raise InputError(
                f"this {family_name(model)} model is written as gguf only with help. {WAY_TO_IT}", "format"
            )
        return None

    def _mapped(self, model: Model, tokenizer: Tokenizer, with_projector: bool = True) -> MappedLayout:
        if template := self._template:
            mapped_reading.require_made_from(layout := MappedLayout(Conversion(template), model), model)
            if with_projector and has_towers(model):
                warn("A template brings no mmproj file. For one, pass --converter in its place.", public=True)
            return layout
        if (script := find_script(self.converter)) is None:
            raise InputError(f"a {family_name(model)} file is read only with help. {WAY_TO_IT}", "converter")
        return MappedLayout(convert(script, model, tokenizer, with_projector), model)

    def check(self, model: Model, tokenizer: Tokenizer | None, is_edited: bool = False) -> None:
        if not self._table(model, tokenizer) and self.template and is_edited:
            raise InputError(
                f"it is of the unedited model, and headshear cannot edit a {family_name(model)} file. {WAY_TO_IT}",
                "template",
            )

    def check_weights(self, model: Model) -> None:
        if (table := self._table(model, None)) and table.template:
            require_same_weights(table.template, model, held_hyperparameters(model))

    def sizes_skeletons(self, model: Model, tokenizer: Tokenizer) -> bool:
        return self._table(model, tokenizer) is not None

    def container(self, model: Model, tokenizer: Tokenizer) -> GgufContainer:
        return GgufContainer.of(self._table(model, tokenizer) or self._mapped(model, tokenizer), model, tokenizer)

    def write(self, quantized: QuantizedModel, tokenizer: Tokenizer, folder: Path) -> list[Path]:
        model, container = quantized.model, quantized.container
        self.check(model, tokenizer)
        layout = (container if isinstance(container, GgufContainer) else self.container(model, tokenizer)).layout
        tag, projector = nearest_tag(quantized.bits), folder / PROJECTOR if layout.projector else None
        path = folder / f"{'-'.join(filter(None, (file_stem(model), quantized.label, tag)))}.gguf"
        layout.write(quantized, tokenizer, path, int(gguf.LlamaFileType[f"MOSTLY_{tag}"]))
        if layout.projector and projector and not projector.exists():
            _write_projector(layout.projector, projector)
        ollama.write_files(model, tokenizer, path, projector)
        return [path]

    def verify(self, origin: Origin, model: Model, tokenizer: Tokenizer) -> str:
        return checking.checked(origin.folder, model, tokenizer)

    def read_beside(self, origin: Origin, original: Model, tokenizer: Tokenizer, container: Container | None) -> Model:
        layout = container.layout if isinstance(container, GgufContainer) else None
        layout = layout if isinstance(layout, MappedLayout) else self._mapped(original, tokenizer, False)
        return mapped_reading.read_beside(files.read_file(origin.folder), layout, original)

    @classmethod
    def card_text(cls, place: Place, size: dict[str, Any], is_stock: bool) -> str:
        return usage.card_text(place, size)

    @classmethod
    def pointing_to(cls, folder: Path, file: str) -> dict[str, str]:
        return ollama.pointing_to(folder, file)

    @classmethod
    def command(cls, place: Place, size: dict[str, Any]) -> str:
        return usage.command("llama-server", place, size)

    @classmethod
    def find(cls, origin: Origin) -> Origin | None:
        """A file, a folder with one, or ORG/NAME/FILE.gguf on the Hub. The origin is that of the file itself."""
        return Origin(str(find_file(origin, "model"))) if names_a_file(origin) else None

    @classmethod
    def weight_files(cls, origin: Origin) -> list[Path]:
        return files.parts_of(origin.folder) if files.read_file(origin.folder).get("split.count") else [origin.folder]

    @classmethod
    def read_config(cls, origin: Origin, ignored: Ignored = frozenset()) -> Any:
        return reading.read_config(origin.folder)

    @classmethod
    def read_model(cls, origin: Origin, device: str = "auto", stream: bool = False) -> Model:
        return reading.read_model(origin.folder, device, stream)

    @classmethod
    def read_tensors(cls, origin: Origin) -> Iterator[tuple[str, Tensor]]:
        file = files.read_file(origin.folder)
        return ((name, file.values(name)) for name in file.entries)

    @classmethod
    def tensor_types(cls, origin: Origin) -> dict[str, str]:
        return reading.tensor_types(origin.folder)

    @classmethod
    def read_tokenizer(cls, origin: Origin, config: Any, trust_remote_code: bool) -> Tokenizer:
        return reading.read_tokenizer(origin.folder)

    @classmethod
    def borrowing(cls, origin: Origin, theirs: Tokenizer) -> Tokenizer | None:
        return pairing.borrowing(origin.folder, theirs)

    @classmethod
    def chat_rules(cls, origin: Origin, borrowed: Tokenizer | None) -> ChatRules:
        return pairing.chat_rules(origin.folder, borrowed)
