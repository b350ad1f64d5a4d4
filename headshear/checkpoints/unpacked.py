"""A model that is published in another form, seen as a plain checkpoint. Its weights are made when first asked for."""

import shutil
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from headshear.checkpoints.json_files import Values, write_json_object
from headshear.checkpoints.origin import Origin
from headshear.checkpoints.side_files import CARD, fetch_side_files, is_side_file
from headshear.checkpoints.weight_files import INDEX, SINGLE
from headshear.system.disk_cache.folder import new_scratch_folder, scratch_folder
from headshear.system.files.ownership import RESULTS_FILE


def side_files(origin: Origin) -> dict[str, Path]:
    fetch_side_files(origin)
    paths = [*origin.folder.absolute().glob("*"), *origin.folder.absolute().glob("additional_chat_templates/*")]
    found = {path.relative_to(origin.folder.absolute()).as_posix(): path for path in paths if path.is_file()}
    return {name: path for name, path in found.items() if name in (CARD, RESULTS_FILE) or is_side_file(name)}


@dataclass(frozen=True, kw_only=True)
class Unpacked(Origin):
    """It goes by the name of `source`, and lies in a scratch folder for as long as it is in use."""

    source: Origin
    # Writes the weight files into a folder.
    unpack: Callable[[Path], None]

    @classmethod
    def of(
        cls, source: Origin, config: Values, files: dict[str, Path], unpack: Callable[[Path], None], **known: Any
    ) -> "Unpacked":
        source, folder = source.absolute(), new_scratch_folder()
        found = cls(source.location, source.revision, folder, source.faults, source=source, unpack=unpack, **known)
        weakref.finalize(found, shutil.rmtree, folder, ignore_errors=True)
        write_json_object(folder / "config.json", config)
        for name, path in files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(path, folder / name)
        return found

    def __deepcopy__(self, memo: dict[int, Any]) -> "Unpacked":
        return self

    def absolute(self) -> "Unpacked":
        return self

    @property
    def is_local(self) -> bool:
        return self.source.is_local

    @property
    def listing(self) -> list[str] | None:
        return self.source.listing and [path.name for path in self.folder.iterdir()]

    def file(self, name: str) -> Path | None:
        if name in (SINGLE, INDEX) and not (self.at_hand(SINGLE) or self.at_hand(INDEX)):
            with scratch_folder() as made:
                self.unpack(made)
                for path in [*made.glob("*.safetensors"), *made.glob(INDEX)]:
                    path.rename(self.folder / path.name)
        return self.at_hand(name)

    def fetch(self, names: Iterable[str]) -> None:
        """All that could be had is there already."""
