"""Bringing a repository to hold a set of files, in one commit. Every step is safe to repeat."""

from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from urllib.parse import quote

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.errors import HfHubHTTPError, RepositoryNotFoundError, RevisionNotFoundError
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import build_hf_headers

from headshear.checkpoints.side_files import CARD, PROCESSOR, TOKENIZER
from headshear.formats.registry import FORMATS
from headshear.publishing.contents import Contents
from headshear.publishing.errors import SECONDS_TO_ANSWER, xet_answers
from headshear.publishing.files import DESCRIPTIONS, ENTRY_MODULE, Upload
from headshear.system import InputError, RunError, log, warn
from headshear.system.files.ownership import runtime_code

COMMIT_MESSAGE = "Publish a model with headshear"
_WEIGHTS = (
    "*.safetensors",
    "*.index.json",
    "pytorch_model*.bin",
    "adapter_model.bin",
    "adapter_config.json",
    "consolidated*.pth",
    "tf_model*.h5",
    "flax_model*.msgpack",
    "*.gguf",
    "*.onnx",
)


@dataclass(frozen=True)
class Destination:
    repo_id: str
    # None is the main branch.
    revision: str | None = None
    public: bool = False
    create_pr: bool = False
    overwrite: bool = False


@dataclass(frozen=True)
class Publication:
    """What publishing did, or in a dry run would do."""

    repo_id: str
    # The repository, the branch or the pull request.
    url: str
    uploaded: list[str]
    unchanged: list[str] = field(default_factory=list)
    deleted: list[str] = field(default_factory=list)
    # What lies in the folder and is not published.
    left_out: list[str] = field(default_factory=list)
    # None after a dry run without a token, which does not ask the hub.
    private: bool | None = None
    # The commit that holds the files. None after a dry run.
    commit: str | None = None


@dataclass(frozen=True)
class Branch:
    """The files that the commit starts from. `commit` is None if the repository has yet to be made."""

    commit: str | None
    private: bool
    files: dict[str, RepoFile]
    exists: bool
    # A branch that only repeats the main one has nothing to lose.
    has_own_files: bool


def _is_weight(name: str) -> bool:
    return any(fnmatchcase(name.rpartition("/")[2], pattern) for pattern in _WEIGHTS)


def stale_files(remote: list[str], published: list[str]) -> list[str]:
    """Files of an earlier model that a loader would prefer to the new one's, or mix with them."""
    known = {*DESCRIPTIONS, *(runtime_code() if ENTRY_MODULE in remote else ())} - {CARD}
    if any(name.endswith(".gguf") for name in remote):
        known |= {*FORMATS["gguf"].side_files}
    return sorted(
        name
        for name in set(remote).difference(published)
        if name in known
        or TOKENIZER.fullmatch(name)
        or PROCESSOR.fullmatch(name)
        or ("/" not in name and _is_weight(name))
    )


def _same(upload: Upload, remote: RepoFile | None) -> bool:
    if remote is None or remote.size != upload.size:
        return False
    return upload.sha256 == remote.lfs.sha256 if remote.lfs else upload.blob_id == remote.blob_id


@dataclass(frozen=True)
class Publisher:
    api: HfApi
    to: Destination
    contents: Contents

    @property
    def files(self) -> dict[str, Upload]:
        return self.contents.files

    def _listing(self, revision: str | None) -> dict[str, RepoFile]:
        entries = self.api.list_repo_tree(self.to.repo_id, recursive=True, revision=revision)
        return {entry.path: entry for entry in entries if isinstance(entry, RepoFile)}

    def _head(self, revision: str | None) -> tuple[str | None, bool]:
        info = self.api.model_info(self.to.repo_id, revision=revision, timeout=SECONDS_TO_ANSWER)
        return info.sha, bool(info.private)

    def branch(self) -> Branch:
        revision = self.to.revision
        try:
            main, private = self._head(None)
        except HfHubHTTPError as error:
            # Hubs other than Hugging Face's may answer with a bare 404.
            if not isinstance(error, RepositoryNotFoundError) and error.response.status_code != 404:
                raise
            branch = Branch(None, not self.to.public, {}, exists=revision is None, has_own_files=False)
        else:
            try:
                commit, exists = self._head(revision)[0] if revision else main, True
            except RevisionNotFoundError:
                commit, exists = main, False
            branch = Branch(commit, private, self._listing(commit), exists, revision is None or commit != main)
        if not branch.exists and str(revision).startswith("refs/"):
            raise InputError(f"{self.to.repo_id} has no {revision}. Open a pull request with --create-pr.", "revision")
        return branch

    def _changes(self, remote: dict[str, RepoFile]) -> tuple[list[str], list[str]]:
        """The names to upload, and those to delete."""
        changed = [name for name, upload in self.files.items() if not _same(upload, remote.get(name))]
        return changed, stale_files(list(remote), [*self.files, *self.contents.kept])

    def plan(self, branch: Branch) -> Publication:
        """Only reads."""
        if not branch.private and not self.to.public:
            raise InputError(
                f"{self.to.repo_id} exists and is public, so anyone could read this model. "
                "Pass --public if that is meant, or choose another name."
            )
        changed, stale = self._changes(branch.files)
        lost = sorted(
            [*(name for name in changed if name in branch.files.keys() - self.contents.extended), *stale],
            key=_is_weight,
            reverse=True,
        )
        if lost and branch.has_own_files and not self.to.overwrite:
            raise InputError(
                f"{self.to.repo_id} already holds other versions of these files: {', '.join(lost[:4])}"
                f"{' and more' if lost[4:] else ''}. Pass --overwrite to replace them, or choose another name."
            )
        if branch.private and self.to.public:
            warn(f"{self.to.repo_id} exists and is private. --public applies only to a new repository.")
        if others := [name for name in branch.files if "/" in name and _is_weight(name)]:
            warn(f"{self.to.repo_id} also holds weights in subfolders, such as {others[0]}. They are left as they are.")
        url = f"{self.api.endpoint}/{self.to.repo_id}" + (f"/tree/{self.to.revision}" if self.to.revision else "")
        unchanged = [name for name in self.files if name not in changed]
        return Publication(self.to.repo_id, url, changed, unchanged, stale, private=branch.private)

    def _earlier_pull_request(self, plan: Publication) -> Publication | None:
        """An open one that holds these very files, as when the answer to its creation was lost."""
        requests = self.api.get_repo_discussions(
            self.to.repo_id, discussion_type="pull_request", discussion_status="open"
        )
        for request in requests:
            if request.title == COMMIT_MESSAGE and not any(self._changes(self._listing(request.git_reference))):
                commit = self._head(request.git_reference)[0]
                return replace(plan, url=request.url, uploaded=[], unchanged=list(self.files), commit=commit)
        return None

    def _commit(self, plan: Publication, parent: str | None) -> Publication:
        size = sum(self.files[name].size for name in plan.uploaded)
        log.info("Uploading %d files, %.1f MB, to %s.", len(plan.uploaded), size / 1e6, plan.url)
        operations: list[CommitOperationAdd | CommitOperationDelete] = [
            *(CommitOperationAdd(name, self.files[name].content) for name in plan.uploaded),
            *(CommitOperationDelete(name) for name in plan.deleted),
        ]
        branch = quote(self.to.revision or "main", safe="") + "?create_pr=1" * self.to.create_pr
        token_url = f"{self.api.endpoint}/api/models/{self.to.repo_id}/xet-write-token/{branch}"
        with xet_answers(token_url, build_hf_headers(token=self.api.token)):
            info = self.api.create_commit(
                self.to.repo_id,
                operations,
                commit_message=COMMIT_MESSAGE,
                revision=self.to.revision,
                create_pr=self.to.create_pr,
                parent_commit=parent,
            )
        # The client passes over, without an error, whatever the repository's .gitignore names.
        arrived = {name: file.size for name, file in self._listing(info.oid).items()}
        if missing := [name for name, upload in self.files.items() if arrived.get(name) != upload.size]:
            raise RunError(
                f"{self.to.repo_id} did not take {', '.join(missing)}. Check its .gitignore, then publish again."
            )
        return replace(plan, url=info.pr_url or plan.url, commit=info.oid)

    def publish(self, branch: Branch) -> Publication:
        if branch.commit is None:
            self.api.create_repo(self.to.repo_id, private=not self.to.public, exist_ok=True)
            # Someone may have made and filled it in the meantime.
            branch = self.branch()
        plan = self.plan(branch)
        if not branch.exists:
            self.api.create_branch(self.to.repo_id, branch=str(self.to.revision), exist_ok=True)
        if not plan.uploaded and not plan.deleted:
            return replace(plan, commit=branch.commit)
        earlier = self._earlier_pull_request(plan) if self.to.create_pr else None
        return earlier or self._commit(plan, branch.commit)
