"""Which files of a folder are published, and the checks that they pass first."""

import ast
import functools
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub.lfs import UploadInfo
from huggingface_hub.utils.sha import git_hash
from torch import Tensor

from headshear.checkpoints.base_card import MAX_TEXT_CHARACTERS
from headshear.checkpoints.json_files import read_json_object
from headshear.checkpoints.loading import load_model
from headshear.checkpoints.origin import Origin
from headshear.checkpoints.side_files import CARD, CONFIGS, LICENCE, PROCESSOR, TOKENIZER, files_of
from headshear.checkpoints.tokenizer_files import code_files, load_tokenizer, tokenizer_files
from headshear.checkpoints.weight_files import INDEX, weight_files
from headshear.formats.registry import find_files
from headshear.publishing.public_files import RECORDS, public_files
from headshear.system import InputError, first_line, track, warn
from headshear.system.disk_cache.mapped import release
from headshear.system.files.ownership import RESULTS_FILE, own_results, runtime_code
from headshear.system.files.reading import read_small_text
from headshear.system.privacy import ACCESS_TOKEN, local_paths_in

ENTRY_MODULE = "modeling_headshear.py"
# Files that describe the model. They are small, and are searched for tokens and local paths.
DESCRIPTIONS = (*CONFIGS, *RECORDS, CARD)


@dataclass
class Upload:
    """A file as it will lie in the repository."""

    content: Path | bytes

    def text(self) -> str:
        content = self.content
        return content.decode() if isinstance(content, bytes) else read_small_text(content, MAX_TEXT_CHARACTERS)

    @property
    def size(self) -> int:
        return len(self.content) if isinstance(self.content, bytes) else self.content.stat().st_size

    @functools.cached_property
    def sha256(self) -> str:
        """As the Hub names a large file."""
        content = self.content
        return (
            UploadInfo.from_bytes(content) if isinstance(content, bytes) else UploadInfo.from_path(str(content))
        ).sha256.hex()

    @property
    def blob_id(self) -> str:
        """As git names any other."""
        return git_hash(self.content if isinstance(self.content, bytes) else self.content.read_bytes())


def _checked_code(folder: Path) -> dict[str, str]:
    """The text of the model's code. None of it is run."""
    try:
        names = code_files(folder, [ENTRY_MODULE])
    except FileNotFoundError as error:
        name = Path(error.filename).name
        raise InputError(f"{folder} lacks {name}, without which the model does not load. Write it again.") from None
    except UnicodeDecodeError:
        raise InputError(f"The code in {folder} is damaged (it is not UTF-8). Write the folder again.") from None
    code = {name: read_small_text(folder / name, MAX_TEXT_CHARACTERS) for name in names}
    for name, text in code.items():
        try:
            tree = ast.parse(text)
        except SyntaxError as error:
            raise InputError(f"{folder / name} is damaged ({first_line(error)}). Write the folder again.") from None
        if not tree.body:
            raise InputError(f"{folder / name} is empty. Write the folder again.")
    return code


def _model_code(folder: Path, config: Any) -> list[str]:
    if not hasattr(config, "headshear"):
        if getattr(config, "auto_map", None):
            raise InputError(f"{folder} names model code that is not headshear's. Upload it with `hf upload`.")
        return []
    code, ours = _checked_code(folder), runtime_code()
    if other := sorted(name for name, text in code.items() if text != ours.get(name)):
        warn(
            f"The folder's {', '.join(other)} came from another version of headshear, or was changed. "
            "It is published as it is, but the model was checked with this version's code."
        )
    return list(code)


def _weights(origin: Origin) -> list[str]:
    folder, paths = Path(origin.location), weight_files(origin)
    if strays := [path for path in paths if path.parent != folder]:
        raise InputError(
            f"{folder / INDEX} names {strays[0]}, which is not in the folder itself. Save the model again."
        )
    names = [path.name for path in paths]
    return names if names == ["model.safetensors"] else [*names, INDEX]


def _require_finite(origin: Origin, tensors: Iterable[tuple[str, Tensor]]) -> None:
    for name, values in track(tensors, "Checking the weights"):
        if not values.isfinite().all():
            raise InputError(f"{origin.location}: {name} holds NaN or infinite values. Write the model again.")
        release()


def _refuse_private_text(path: Path, text: str, token: str | None) -> None:
    # A stand-in token of a few letters, as private hubs allow, would match ordinary words.
    if ACCESS_TOKEN.search(text) or (token and len(token) >= 16 and token in text):
        raise InputError(f"{path} holds an access token. Remove it, then publish again.")
    for found in local_paths_in(text):
        raise InputError(f"{path} holds the local path {found}. Remove it, then publish again.")


def checked_files(folder: Path, token: str | None, trust_remote_code: bool, include_samples: bool) -> dict[str, Upload]:
    """The files that the format knows, by name, once the folder has proved whole and has loaded."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Give the one that compress, run or export wrote.", "folder")
    record, names = own_results(folder), [*DESCRIPTIONS, *files_of(folder, LICENCE)]
    listed = [folder / Path(row["file"]).name for row in record.get("sizes", []) if row["file"] != "."]
    if listed and listed[0].is_dir():
        raise InputError(f"{folder} holds several models. Publish each in a repository, as with {listed[0]}.", "folder")
    found = [find_files(place) for place in listed or [folder]]
    config, origin, kind = found[0]
    if kind and not kind.is_checkpoint:
        names += [path.name for _, own, _ in found for path in kind.weight_files(own)]
        names += [*files_of(folder, TOKENIZER), *kind.side_files]
    else:
        names += [*_weights(origin), *_model_code(folder, config), *files_of(folder, PROCESSOR)]
        names += tokenizer_files(folder, load_tokenizer(origin, config, trust_remote_code))
    files = {name: Upload(folder / name) for name in sorted(set(names)) if (folder / name).is_file()}
    for name in files.keys() & {*CONFIGS, RESULTS_FILE}:
        read_json_object(folder / name)
    if not include_samples:
        files = {name: upload for name, upload in files.items() if name not in RECORDS}
    files |= {name: Upload(text.encode()) for name, text in public_files(folder, include_samples).items()}
    for name in filter(files.__contains__, DESCRIPTIONS):
        _refuse_private_text(folder / name, files[name].text(), token)
    for _, own, _ in found:
        _require_finite(own, kind.read_tensors(own) if kind else load_model(own, config, "cpu").state_dict().items())
    if CARD not in files:
        warn(f"{folder} has no model card. Folders that headshear.save and the commands write have one.")
    return dict(sorted(files.items()))


def left_out(folder: Path, files: dict[str, Upload]) -> list[str]:
    """What lies at the top of the folder and is not published."""
    published = {name.partition("/")[0] for name in files}
    return sorted(path.name + "/" * path.is_dir() for path in folder.iterdir() if path.name not in published)
