"""Fetch a model's files from the Hugging Face hub, or find them in its cache. A `repo` may end in `@REVISION`."""

import contextlib
import errno
from collections.abc import Iterator
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors, utils

from lowprec.errors import ConfigError, RunError
from lowprec.paths import split_revision

_SMALL_FILES = ["*config.json", "*.index.json", "*token*", "vocab.*", "merges.txt", "*.model", "chat_template.*"]
_SMALL_FILES += ["additional_chat_templates/*.jinja", "lowprec_training.json"]
_NESTED_FILES = "*/*[!a]"  # all that is in a subfolder, except for those templates


@contextlib.contextmanager
def _explained(repo: str, token: str | None = None) -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError as error:
        raise ConfigError(f"{repo} is gated. Accept its terms on the Hugging Face hub and set HF_TOKEN.") from error
    except errors.RevisionNotFoundError as error:
        raise ConfigError(unknown_revision(repo)) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise ConfigError(
            f"Model {repo!r} is neither a file or folder here nor a model on the Hugging Face hub. "
            "Check the name; a private model needs HF_TOKEN."
        ) from error
    except (errors.HfHubHTTPError, errors.EntryNotFoundError, errors.OfflineModeIsEnabled) as error:
        raise ConfigError(
            f"Model {repo!r} is not a file or folder here, and could not be fetched from the Hugging Face hub "
            f"({_hidden(token, str(error)).strip().splitlines()[0]}). Check the name and the connection."
        ) from error
    except Exception as error:  # the hub's HTTP client and its file transfer each have their own base class
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EACCES):
            raise
        cause = " ".join(_hidden(token, str(error)).split()).removesuffix(".") or type(error).__name__
        raise RunError(f"Could not download {repo}: {cause:.300}. Run it again to continue.") from error


def unknown_revision(repo: str) -> str:
    bare, revision = split_revision(repo)
    return f"{bare} has no branch, tag or commit {revision!r}. Check the revision."


def _hidden(token: str | None, text: str) -> str:
    return text.replace(token, "REDACTED") if token else text


def current_commit(repo: str, token: str | None = None) -> str | None:
    """The commit that `repo`'s config comes from, as transformers finds it. A mirror's index can name one it lacks."""
    bare, revision = split_revision(repo)
    for name in ("config.json", "adapter_config.json"):
        with contextlib.suppress(errors.EntryNotFoundError), utils.disable_progress_bars():
            return Path(huggingface_hub.hf_hub_download(bare, name, revision=revision, token=token)).parent.name
    return revision


def fetch_description(repo: str, with_code: bool) -> Path:
    """The cached folder of `repo`, holding at least its config and tokenizer."""
    patterns = [*_SMALL_FILES, "*.py"] if with_code else _SMALL_FILES
    with _explained(repo):
        commit = current_commit(repo)
        with utils.disable_progress_bars():
            folder = huggingface_hub.snapshot_download(
                split_revision(repo)[0], revision=commit, allow_patterns=patterns, ignore_patterns=_NESTED_FILES
            )
    return Path(folder)


def list_files(repo: str, token: str | None = None) -> list[str]:
    bare, revision = split_revision(repo)
    with _explained(repo, token):
        return huggingface_hub.list_repo_files(bare, revision=revision, token=token)


def cached_files(repo: str) -> list[str]:
    """Those of the repository's files that have been downloaded."""
    bare, revision = split_revision(repo)
    try:
        folder = Path(
            huggingface_hub.snapshot_download(bare, revision=revision, allow_patterns=[], local_files_only=True)
        )
    except (errors.EntryNotFoundError, errors.HFValidationError):
        return []
    return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]


def fetch_file(repo: str, name: str, folder: Path | None = None, token: str | None = None) -> Path:
    """Download one file into `folder`, or else the cache."""
    bare, revision = split_revision(repo)
    with _explained(repo, token):
        return Path(huggingface_hub.hf_hub_download(bare, name, revision=revision, local_dir=folder, token=token))


def fetch_files(repo: str, folder: Path, names: list[str], quietly: bool = False) -> None:
    """Download `names` into the cached `folder`, at the revision that it holds."""
    with _explained(repo), utils.disable_progress_bars() if quietly else contextlib.nullcontext():
        huggingface_hub.snapshot_download(split_revision(repo)[0], revision=folder.name, allow_patterns=names)
