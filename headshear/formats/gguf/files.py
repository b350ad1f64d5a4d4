"""The container itself: typed metadata, a list of tensors, and their data."""

import math
import mmap
import os
import re
import struct
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType, GGUFValue, GGUFValueType
from torch import Tensor

from headshear.compress.quantize.block_types import BlockType
from headshear.system import InputError, first_line
from headshear.system.disk_cache.mapped import map_bytes

Fields = dict[str, GGUFValue]
ARCHITECTURE = "general.architecture"
_ALIGNMENT = gguf.GGUF_DEFAULT_ALIGNMENT
# The struct code of each type of number, in the order of the types' own numbers. Text and arrays have none.
_CODES = {GGUFValueType(number): f"<{code}" for number, code in enumerate("BbHhIif?  Qqd") if code != " "}
_MAX_ITEMS = 2**22
FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
PART = re.compile(r"(.+)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE)


class Entry(NamedTuple):
    name: str
    shape: tuple[int, ...]
    type_name: str
    bytes: int

    @property
    def weights(self) -> int:
        return math.prod(self.shape)

    def typed_as(self, kind: BlockType) -> "Entry":
        return self._replace(type_name=kind.name, bytes=kind.bytes((math.prod(self.shape[:-1]), self.shape[-1])))


def typed(values: Mapping[str, Any]) -> Fields:
    """With the types that llama.cpp insists on: whole numbers are unsigned, but signed within arrays."""

    def field(value: Any) -> GGUFValue:
        if isinstance(value, GGUFValue):
            return value
        if isinstance(value, list):
            return GGUFValue(value, GGUFValueType.ARRAY, GGUFValueType.get_type(value[0]))
        return GGUFValue(value, GGUFValueType.UINT32 if type(value) is int else GGUFValueType.get_type(value))

    return {key: field(value) for key, value in values.items() if value is not None}


def _value_bytes(values: list[Any], kind: Any) -> int:
    if kind != GGUFValueType.STRING:
        return len(values) * struct.calcsize(_CODES[kind])
    return sum(8 + len(text.encode() if isinstance(text, str) else text) for text in values)


def fields_bytes(fields: Fields) -> int:
    total = _value_bytes(list(fields), GGUFValueType.STRING) + 4 * len(fields)
    for field in fields.values():
        is_array = field.type == GGUFValueType.ARRAY
        total += 12 + _value_bytes(field.value, field.sub_type) if is_array else _value_bytes([field.value], field.type)
    return total


def _aligned(size: int, alignment: int = _ALIGNMENT) -> int:
    return size + -size % alignment


def file_bytes(metadata_bytes: int, entries: list[Entry]) -> int:
    listing = sum(24 + len(entry.name) + 8 * len(entry.shape) for entry in entries)
    return _aligned(24 + metadata_bytes + listing) + sum(_aligned(entry.bytes) for entry in entries)


def write_file(path: Path, fields: Fields, entries: list[Entry], data: Iterable[np.ndarray] | None) -> None:
    """Without `data` every tensor is zeros, which take no room on the disk."""
    writer = gguf.GGUFWriter(path, fields[ARCHITECTURE].value)
    for key, field in fields.items():
        if key != ARCHITECTURE:
            writer.add_key_value(key, field.value, field.type, field.sub_type)
    for entry in entries:
        # Under any dtype but uint8, the shape counts weights and not bytes.
        writer.add_tensor_info(
            entry.name, entry.shape, np.dtype("f4"), entry.bytes, GGMLQuantizationType[entry.type_name]
        )
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for values in data or ():
            writer.write_tensor_data(values)
            del values
    except BaseException:
        path.unlink(missing_ok=True)
        raise
    finally:
        writer.close()
    if data is None:
        os.truncate(path, file_bytes(fields_bytes(fields), entries))


@dataclass(frozen=True)
class GgufFile:
    path: Path
    fields: Fields
    entries: dict[str, Entry]
    # Each tensor's bytes, mapped from the file.
    data: dict[str, Tensor]

    def get(self, key: str, default: Any = None) -> Any:
        return self.fields[key].value if key in self.fields else default

    def floats(self, name: str) -> Tensor:
        """A tensor that is not quantised, as it lies in the file."""
        return self.data[name].view(FLOATS[self.entries[name].type_name]).view(self.entries[name].shape)

    def values(self, name: str) -> Tensor:
        """A tensor in float32, in the file's own row order."""
        entry = self.entries[name]
        if entry.type_name in FLOATS:
            return self.floats(name).to(torch.float32, copy=True)
        data = self.data[name].numpy().reshape(*entry.shape[:-1], -1)
        try:
            return torch.from_numpy(gguf.dequantize(data, GGMLQuantizationType[entry.type_name]))
        except NotImplementedError:
            raise InputError(f"{self.path}: {name} has the type {entry.type_name}, which cannot be read.") from None


class _Cursor:
    """gguf's own reader makes several arrays for each token, so it takes seconds, and it trusts a damaged count."""

    def __init__(self, data: mmap.mmap) -> None:
        self.data, self.place = data, 4

    def number(self, code: str) -> Any:
        (value,) = struct.unpack_from(code, self.data, self.place)
        self.place += struct.calcsize(code)
        return value

    def count(self) -> int:
        if (count := self.number("<Q")) > min(_MAX_ITEMS, len(self.data)):
            raise ValueError(f"it lists {count} items, and the limit is {min(_MAX_ITEMS, len(self.data))}")
        return count

    def text(self) -> str:
        size = self.number("<Q")
        if size > len(self.data) - self.place:
            raise ValueError("a text runs past its end")
        self.place += size
        return self.data[self.place - size : self.place].decode()

    def reader(self, kind: GGUFValueType) -> Callable[[], Any]:
        if kind == GGUFValueType.ARRAY:
            raise ValueError("it nests arrays")
        return self.text if kind == GGUFValueType.STRING else lambda: self.number(_CODES[kind])

    def field(self) -> GGUFValue:
        kind = GGUFValueType(self.number("<I"))
        if kind != GGUFValueType.ARRAY:
            return GGUFValue(self.reader(kind)(), kind)
        item_kind = GGUFValueType(self.number("<I"))
        item = self.reader(item_kind)
        return GGUFValue([item() for _ in range(self.count())], kind, item_kind)

    def entry(self) -> tuple[Entry, int]:
        name, axes = self.text(), self.number("<I")
        if not 1 <= axes <= 4:
            raise ValueError(f"a tensor has {axes} axes")
        shape = tuple(reversed([self.number("<Q") for _ in range(axes)]))
        if (number := self.number("<I")) not in gguf.GGML_QUANT_SIZES:
            raise InputError(
                f"{name} has the type {number}, which the gguf package does not know. Upgrade that package"
            )
        kind = GGMLQuantizationType(number)
        block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        if 0 in shape or shape[-1] % block:
            raise ValueError(f"{name} has the shape {list(shape)}")
        return Entry(name, shape, kind.name, math.prod(shape) // block * block_bytes), self.number("<Q")


def _parse(path: Path, data: mmap.mmap) -> GgufFile:
    cursor = _Cursor(data)
    if data[:4] != b"GGUF":
        raise ValueError("it does not begin with GGUF")
    if (version := cursor.number("<I")) not in (2, 3):
        raise ValueError(f"its version is {version}, and only little-endian versions 2 and 3 are read")
    tensor_count, field_count = cursor.count(), cursor.count()
    fields = {cursor.text(): cursor.field() for _ in range(field_count)}
    listed = [cursor.entry() for _ in range(tensor_count)]
    alignment = fields["general.alignment"].value if "general.alignment" in fields else _ALIGNMENT
    if not isinstance(alignment, int) or alignment <= 0:
        raise ValueError(f"its alignment is {alignment!r}")
    start = _aligned(cursor.place, alignment)
    if cut := [entry.name for entry, offset in listed if start + offset + entry.bytes > len(data)]:
        raise ValueError(f"it ends before {cut[0]} does")
    whole = map_bytes(path)
    tensors = {entry.name: whole[start + offset :][: entry.bytes] for entry, offset in listed}
    return GgufFile(path, fields, {entry.name: entry for entry, _ in listed}, tensors)


def _read_part(path: Path) -> GgufFile:
    try:
        with open(path, "rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return _parse(Path(path), data)
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror}). Give the path of a GGUF file.") from None
    except InputError as error:
        raise InputError(f"{path}: {error}, or use a file of other types.") from None
    except (ValueError, struct.error) as error:
        reason = "it is cut short" if isinstance(error, struct.error) else first_line(error)
        raise InputError(
            f"{path} is damaged, or is no GGUF file that can be read ({reason}). Fetch it again."
        ) from None


def parts_of(path: Path) -> list[Path]:
    """All the files of a split model, given any of them. llama.cpp too finds them by their names."""
    if (found := PART.fullmatch(path.name)) is None:
        return [path]
    return [path.with_name(f"{found[1]}-{part + 1:05}-of-{found[3]}{found[4]}") for part in range(int(found[3]))]


def read_file(path: Path) -> GgufFile:
    """A model in one file or several. Its tensors take memory only as they are read."""
    file = _read_part(path)
    if (count := file.get("split.count", 0)) in (0, 1):
        return file
    if len(paths := parts_of(Path(path))) != count:
        raise InputError(f"{path} is one of {count} parts. Name them as in MODEL-00001-of-{count:0>5}.gguf.")
    parts = [_read_part(part) for part in paths]
    entries = {name: entry for part in parts for name, entry in part.entries.items()}
    if len(entries) != parts[0].get("split.tensors.count", len(entries)):
        raise InputError(f"the parts of {path} do not belong together. Fetch them again.")
    return replace(parts[0], entries=entries, data={name: own for part in parts for name, own in part.data.items()})
