"""The file that a name stands for: a path, a folder with one model in it, or ORG/NAME/FILE.gguf on the Hub."""

import os
import re
from pathlib import Path

from headshear.checkpoints.origin import Origin
from headshear.formats.gguf.files import parts_of
from headshear.system import InputError

PROJECTOR = "mmproj-F16.gguf"
_HUB_FILE = re.compile(r"(\w[\w.-]*/[\w.-]+)/(.+\.gguf)")


def models_in(folder: Path) -> list[Path]:
    """The first file of each."""
    found = (path for path in sorted(folder.glob("*.[gG][gG][uU][fF]")) if "mmproj" not in path.name.lower())
    return list(dict.fromkeys(next(filter(Path.exists, parts_of(path)), path) for path in found))


def names_a_file(origin: Origin) -> bool:
    path = Path(origin.location)
    return (
        path.is_file()
        or path.suffix.lower() == ".gguf"
        or (not (path / "config.json").exists() and bool(models_in(path)))
    )


def find_file(origin: Origin, subject: str) -> Path:
    name, path = origin.location, Path(origin.location)
    if (on_hub := _HUB_FILE.fullmatch(name)) and not os.path.exists(path.parts[0]):
        repository, fetched = Origin(on_hub[1], origin.revision), []
        for part in (part.as_posix() for part in parts_of(Path(on_hub[2]))):
            if (found := repository.file(part)) is None:
                raise InputError(f"{on_hub[1]} has no file {part}. Write it as the Hub lists it.", subject)
            fetched.append(found)
        return fetched[0]
    if len(found_here := models_in(path) or [path]) > 1:
        raise InputError(f"{name} holds {len(found_here)} GGUF files. Name one, such as {found_here[0]}.", subject)
    return found_here[0].absolute()
