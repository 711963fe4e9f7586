"""`tune download`: fetch a model from the Hugging Face hub."""

import errno
from pathlib import Path

from huggingface_hub import errors, is_offline_mode, list_repo_files, snapshot_download

from lowprec.config.common import command_line
from lowprec.config.redact import redact
from lowprec.errors import ConfigError, RunError
from lowprec.gguf.repos import Choice, fetch_gguf, holds_only_ggufs, parse_choice
from lowprec.hub import cached_files, current_commit, unknown_revision
from lowprec.notices import notice
from lowprec.paths import split_revision, user_path

# Copies of the weights for other runtimes, which often outweigh the model itself.
DEFAULT_IGNORED = "*.onnx,*.onnx_data,*.h5,*.msgpack,*.ot,*.tflite,*.pth,onnx/*,coreml/*,original/*,runs/*"


def download(repo: str, output_dir: str | None, ignore_patterns: str | None, token: str | None) -> None:
    folder = None if output_dir is None else user_path(output_dir)
    if folder is not None and folder.is_file():
        raise ConfigError(f"--output-dir {folder} is a file. Choose a folder.")
    if choice := parse_choice(repo):
        if ignore_patterns is not None:
            notice(f"{repo} is one model, so --ignore-patterns is not used.")
        path = fetch_gguf(choice, folder, token)
    else:
        path = _fetch_repo(repo, folder, ignore_patterns, token)
    print(path)
    model = repo if output_dir is None else path if path.is_file() else output_dir
    notice(f"Next: {command_line('generate', f'model={model}', 'prompt=Hello')}")


def _other_copies(files: list[str]) -> list[str]:
    """Patterns for the same weights in forms other than the one that lowprec would read."""
    patterns = ["*.gguf"]
    if "model.safetensors" in files or "model.safetensors.index.json" in files:
        patterns += ["pytorch_model*.bin*", "consolidated*.safetensors*"]  # the second is Mistral's own layout
    if "adapter_model.safetensors" in files:
        patterns += ["adapter_model.bin"]
    return patterns


def _fetch_repo(repo: str, folder: Path | None, ignore_patterns: str | None, token: str | None) -> Path:
    patterns = DEFAULT_IGNORED if ignore_patterns is None else ignore_patterns
    ignored = [pattern.strip() for pattern in patterns.split(",") if pattern.strip() not in ("", "None")]
    bare, revision = split_revision(repo)
    try:
        commit = current_commit(repo, token)
        if ignore_patterns is None:
            files = cached_files(repo) if is_offline_mode() else list_repo_files(bare, revision=revision, token=token)
            if holds_only_ggufs(files):
                return fetch_gguf(Choice(repo), folder, token)
            ignored += _other_copies(files)
        return Path(snapshot_download(bare, revision=commit, local_dir=folder, ignore_patterns=ignored, token=token))
    except (ConfigError, RunError):
        raise
    except errors.HFValidationError:
        raise ConfigError(f"{repo!r} is not a hub name. Write it as owner/name.") from None
    except errors.GatedRepoError:
        raise ConfigError(f"{repo} is gated. Accept its terms on the hub, then set HF_TOKEN or --hf-token.") from None
    except errors.RevisionNotFoundError:
        raise ConfigError(unknown_revision(repo)) from None
    except errors.RepositoryNotFoundError:
        raise ConfigError(f"The hub has no model {repo}. Check the name; a private one needs HF_TOKEN.") from None
    except Exception as error:  # the hub's HTTP client has its own base class
        if getattr(error, "errno", None) == errno.ENOSPC:
            raise
        cause = redact(" ".join(str(error).split()), token)
        raise RunError(f"Could not download {repo}: {cause:.300} Run it again to continue.") from None
