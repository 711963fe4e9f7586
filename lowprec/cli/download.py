"""`tune download`: fetch a model from the Hugging Face hub."""

import errno

from huggingface_hub import errors, snapshot_download

from lowprec.config import command_line
from lowprec.config.redact import redact
from lowprec.errors import ConfigError, RunError
from lowprec.hub import current_commit
from lowprec.notices import notice
from lowprec.paths import user_path

# Copies of the weights for other runtimes, which often outweigh the model itself.
DEFAULT_IGNORED = "*.onnx,*.onnx_data,*.h5,*.msgpack,*.ot,*.tflite,*.pth,onnx/*,coreml/*,original/*,runs/*"


def download(repo: str, output_dir: str | None, ignore_patterns: str | None, token: str | None) -> None:
    patterns = DEFAULT_IGNORED if ignore_patterns is None else ignore_patterns
    ignored = [pattern.strip() for pattern in patterns.split(",") if pattern.strip() not in ("", "None")]
    folder = None if output_dir is None else user_path(output_dir)
    if folder is not None and folder.is_file():
        raise ConfigError(f"--output-dir {folder} is a file. Choose a folder.")
    try:
        commit = current_commit(repo, token)
        path = snapshot_download(repo, revision=commit, local_dir=folder, ignore_patterns=ignored, token=token)
    except errors.HFValidationError:
        raise ConfigError(f"{repo!r} is not a hub name. Write it as owner/name.") from None
    except errors.GatedRepoError:
        raise ConfigError(f"{repo} is gated. Accept its terms on the hub, then set HF_TOKEN or --hf-token.") from None
    except errors.RepositoryNotFoundError:
        raise ConfigError(f"The hub has no model {repo}. Check the name; a private one needs HF_TOKEN.") from None
    except Exception as error:  # the hub's HTTP client has its own base class
        if getattr(error, "errno", None) == errno.ENOSPC:
            raise
        cause = redact(" ".join(str(error).split()), token)
        raise RunError(f"Could not download {repo}: {cause:.300} Run it again to continue.") from None
    print(path)
    notice(f"Next: {command_line('generate', f'model={output_dir or repo}', 'prompt=Hello')}")
