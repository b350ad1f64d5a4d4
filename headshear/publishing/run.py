"""Publishing a checkpoint folder to the Hugging Face Hub, or to the one that HF_ENDPOINT names."""

import os
import re
from dataclasses import asdict, replace
from pathlib import Path

from huggingface_hub import HfApi, get_token
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id

from headshear.formats.base import Place
from headshear.publishing.contents import Contents, Earlier, contents_for, takes_other_sizes
from headshear.publishing.errors import with_retries
from headshear.publishing.files import Upload, checked_files, left_out
from headshear.publishing.hub import Destination, Publication, Publisher
from headshear.reports.blocks import Cell, Report, Section, Table, Text
from headshear.reports.result import Result
from headshear.system import InputError, local_path

_BRANCH = re.compile(r"(?![0-9a-f]{40}$|.*\.\.)\w[\w.-]*(/\w[\w.-]*)*")


def _check_names(to: Destination) -> None:
    try:
        validate_repo_id(to.repo_id)
    except HFValidationError:
        raise InputError(
            f"{to.repo_id!r} is not a repository's name. Write OWNER/NAME, in letters, digits, '-', '_' "
            "and '.', with at most 96 in the name.",
            "repo_id",
        ) from None
    if to.revision is not None and not _BRANCH.fullmatch(to.revision):
        raise InputError(f"{to.revision!r} is not a branch. Give a name such as v2, or refs/pr/1.", "revision")
    if to.create_pr and str(to.revision).startswith("refs/"):
        raise InputError(f"{to.revision} is already a pull request. Leave --create-pr out to add to it.", "revision")


def _place(to: Destination) -> Place:
    # A pull request's card is for the branch that it will be merged into.
    branch = None if str(to.revision).startswith("refs/") else to.revision
    return Place(to.repo_id.rpartition("/")[2], (), to.repo_id, branch)


def _attempt(api: HfApi, to: Destination, folder: Path, files: dict[str, Upload], dry_run: bool) -> Publication:
    if "/" not in to.repo_id:
        to = replace(to, repo_id=f"{api.whoami()['name']}/{to.repo_id}")
    branch = Publisher(api, to, Contents(files)).branch()
    has_sizes = branch.has_own_files and takes_other_sizes(files)
    earlier = Earlier.at(api, to.repo_id, branch.commit, branch.files) if has_sizes else Earlier()
    publisher = Publisher(api, to, contents_for(folder, files, _place(to), earlier, to.overwrite))
    return publisher.plan(branch) if dry_run else publisher.publish(branch)


def publish(
    folder: str | os.PathLike[str],
    repo_id: str,
    *,
    public: bool = False,
    revision: str | None = None,
    create_pr: bool = False,
    overwrite: bool = False,
    dry_run: bool = False,
    trust_remote_code: bool = False,
    include_samples: bool = False,
) -> Publication:
    """Check a checkpoint folder, and upload its model, records and card in one commit.

    The login, `HF_TOKEN` and `HF_ENDPOINT` are huggingface_hub's own. A public repository needs `public`.
    Your own texts, prompts, answers to them and file names stay behind unless `include_samples`.
    Another size of a GGUF model is added to those that are there. Replacing files needs `overwrite`, which also
    deletes those of another model. After a failure, call it again.
    """
    to = Destination(repo_id, None if revision == "main" else revision, public, create_pr, overwrite)
    _check_names(to)
    token = get_token()
    if token is None and not dry_run:
        raise InputError("No Hugging Face token was found. Run `hf auth login`, or set HF_TOKEN, with write access.")
    path, api = local_path(folder), HfApi(token=token, library_name="headshear")
    held = checked_files(path, token, trust_remote_code, include_samples)
    if token is None:
        files = contents_for(path, held, _place(to), Earlier(), overwrite).files
        publication = Publication(repo_id, f"{api.endpoint}/{repo_id}", list(files))
    else:
        publication = with_retries(lambda: _attempt(api, to, path, held, dry_run), repo_id)
    return replace(publication, left_out=left_out(path, held))


def publication_outcome(publication: Publication, dry_run: bool) -> Result:
    if not dry_run:
        changed = publication.uploaded or publication.deleted
        subtitle = f"{'Published' if changed else 'Already published'}: {publication.url}"
    else:
        subtitle = f"Dry run: the folder is whole and loads. Nothing was sent to {publication.url}"
    actions = {
        "to upload" if dry_run else "uploaded": publication.uploaded,
        "already there": publication.unchanged,
        "to delete" if dry_run else "deleted": publication.deleted,
        "left out": publication.left_out,
    }
    rows: list[list[Cell]] = [[name, action] for action, names in actions.items() for name in names]
    if publication.private is None:
        state = "No token was found, so the hub was not asked what the repository holds."
    else:
        state = f"The repository {'would be' if dry_run else 'is'} {'private' if publication.private else 'public'}."
    report = Report(
        publication.repo_id, subtitle, [Section("Files", [Table("Files", ["File", ""], rows), Text(state)])]
    )
    return Result("publish", asdict(publication) | {"dry_run": dry_run}, report)
