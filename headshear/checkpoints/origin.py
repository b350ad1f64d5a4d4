"""Where a checkpoint's files come from. A file that the Hub failed to supply is never taken for an absent one."""

import functools
import json
import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub.errors import (
    CacheNotFound,
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    LocalEntryNotFoundError,
    OfflineModeIsEnabled,
    RemoteEntryNotFoundError,
)

from headshear.models import Model
from headshear.system import InputError, first_line
from headshear.system.disk_cache.entries import key_digest
from headshear.system.disk_cache.folder import cache_root
from headshear.system.files.writing import write_json

_SECONDS_TO_ANSWER = 10


def _cause(error: BaseException) -> BaseException:
    """The client reports a rate limit, a server error and a refused token alike as a file missing from its cache."""
    return error.__cause__ or error if isinstance(error, LocalEntryNotFoundError) else error


def _fault(error: BaseException) -> tuple[str, str]:
    """What went wrong, in words that hold no local path, and the way out."""
    error = _cause(error)
    if isinstance(error, OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE is set", "Unset it, or download the model first."
    if isinstance(error, GatedRepoError):
        return "the repository is gated", "Accept its terms, then run `hf auth login`."
    if not isinstance(error, HfHubHTTPError):
        return type(error).__name__, f"{first_line(error)}. Check the name and the connection."
    status = error.response.status_code
    reason = " ".join((error.server_message or error.response.reason_phrase).split())[:300].rstrip(".")
    if status == 429 or status >= 500:
        return f"{status}: {'its rate limit was reached' if status == 429 else reason}", "Try again later."
    if status == 403:
        return f"{status}: {reason}", "Use a token that may read it; a fine-grained one needs access to gated models."
    return f"{status}: {reason}", "Check the name, the revision and your login (`hf auth login`)."


@dataclass(frozen=True)
class Origin:
    """A checkpoint: a local folder, or a Hub repository at one commit."""

    location: str
    revision: str | None = None
    # A repository's folder in the Hub's cache, which is named after its commit.
    snapshot: Path | None = field(default=None, compare=False, repr=False)
    # Why `fetch` did not get each file that may exist.
    faults: dict[str, str] = field(default_factory=dict, compare=False, repr=False)
    # How its weights were published, if as "fp8" or "mxfp4". And for an adapter, its base.
    quantised_as: str | None = None
    merged_into: "Origin | None" = None

    @classmethod
    def of_loaded(cls, name: str) -> "Origin":
        """Where transformers found a model by this name. It does not note the revision, and a folder may have moved."""
        is_path = os.path.isdir(name) or os.path.isabs(name)
        with suppress(CacheNotFound):
            for repository in () if is_path else hub.scan_cache_dir(hub.constants.HF_HUB_CACHE).repos:
                if repository.repo_type == "model" and repository.repo_id == name and repository.revisions:
                    likeliest = max(repository.revisions, key=lambda one: ("main" in one.refs, one.last_modified))
                    return cls(name, None, likeliest.snapshot_path)
        return cls(os.path.abspath(name))

    def absolute(self) -> "Origin":
        """The working folder may change before a model is saved."""
        return Origin(os.path.abspath(self.location)) if self.is_local else self

    def pinned(self, name: str) -> "Origin":
        """A repository at the commit of that file, so that all the others come from the same one."""
        # The cache keeps each snapshot in a folder named after its commit.
        path = None if self.is_local or self.snapshot else self.file(name)
        return Origin(self.location, path.parent.name, path.parent) if path else self

    @property
    def is_local(self) -> bool:
        return self.snapshot is None and (os.path.isdir(self.location) or os.path.isabs(self.location))

    @property
    def name(self) -> str:
        """Fit to record: it holds no local path."""
        path = Path(self.location)
        return (path if path.is_file() else path.resolve()).name if self.is_local else self.location

    @property
    def folder(self) -> Path:
        """Where the files that are at hand lie. Loading from here makes no request."""
        return self.snapshot or Path(self.location)

    @property
    def _commit(self) -> str | None:
        return self.snapshot.name if self.snapshot else self.revision

    def at_hand(self, name: str) -> Path | None:
        path = self.folder / name
        return path if (self.snapshot or self.is_local) and path.is_file() else None

    @functools.cached_property
    def listing(self) -> list[str] | None:
        """The names of a repository's files, or None if the Hub does not say. Kept, since a commit never changes."""
        if self.snapshot is None:
            return None
        kept = cache_root() / "listings" / key_digest({"repository": self.location, "commit": self._commit})
        with suppress(OSError, ValueError):
            return json.loads(kept.read_bytes())
        try:
            info = hub.HfApi().model_info(self.location, revision=self._commit, timeout=_SECONDS_TO_ANSWER)
        except Exception:  # Each file is then asked for by name, which reports the fault.
            return None
        if names := [file.rfilename for file in info.siblings or ()]:
            with suppress(OSError):
                write_json(kept, names)
        return names or None

    def _is_absent(self, name: str) -> bool:
        if self.is_local or self.snapshot is None:
            return self.is_local
        # The client notes the files that the Hub has said are not there.
        if hub.try_to_load_from_cache(self.location, name, revision=self._commit) is not None:
            return True
        return self.listing is not None and name not in self.listing

    def file(self, name: str) -> Path | None:
        """The local path of one of the checkpoint's files, downloaded if need be. None if it has no such file."""
        if (path := self.at_hand(name)) or self._is_absent(name):
            return path
        try:
            return Path(hub.hf_hub_download(self.location, name, revision=self._commit))
        except RemoteEntryNotFoundError:
            return None
        except HFValidationError as error:
            raise InputError(
                f"{self.location!r} is not a local folder, nor a Hub name ({first_line(error)}). Check it.", "model"
            ) from None
        except Exception as error:  # The client also passes on its HTTP library's errors.
            # Older clients turn to their cache after only some kinds of fault.
            if isinstance(cached := hub.try_to_load_from_cache(self.location, name, revision=self._commit), str):
                return Path(cached)
            fault, advice = _fault(error)
            if self.snapshot is None:
                failure = f"{self.location!r} is not a local folder, and the Hub did not supply it"
            else:
                failure = f"the Hub did not supply {name} of {self.location}"
            raise InputError(f"{failure} ({fault}). {advice}", "model") from None

    def fetch(self, names: Iterable[str]) -> None:
        """Download files that the work can start without, and note in `faults` those that did not come."""
        self.faults.clear()
        silence = None
        for name in (name for name in names if not self.at_hand(name) and not self._is_absent(name)):
            if silence:
                self.faults[name] = silence
                continue
            try:
                # This fails at once, where a download would go on trying for half a minute.
                url = hub.hf_hub_url(self.location, name, revision=self._commit)
                hub.get_hf_file_metadata(url, timeout=_SECONDS_TO_ANSWER)
                hub.hf_hub_download(self.location, name, revision=self._commit)
            except RemoteEntryNotFoundError:
                continue
            except Exception as error:
                self.faults[name] = _fault(error)[0]
                silence = None if isinstance(_cause(error), HfHubHTTPError) else self.faults[name]


def origin_of(model: Model) -> Origin | None:
    """Where the model was loaded from, if it was."""
    if not hasattr(model, "headshear_origin") and model.name_or_path:
        model.headshear_origin = Origin.of_loaded(model.name_or_path)
    return getattr(model, "headshear_origin", None)
