"""llama.cpp's programs and the real models, for tests that compare with them."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import gguf
import huggingface_hub
import pytest
import torch

from lowprec import ConfigError
from lowprec.export.files import write_gguf
from lowprec.models import open_model
from lowprec.models.weights import read_weights


def _unavailable(reason: str):
    if os.environ.get("LOWPREC_REQUIRE_LLAMA_CPP") == "1":
        pytest.fail(f"{reason}, and LOWPREC_REQUIRE_LLAMA_CPP=1")
    pytest.skip(reason)


def require() -> None:
    for program in ("llama-tokenize", "llama-results", "llama-quantize"):
        if not shutil.which(program):
            _unavailable(f"llama.cpp's {program} is not on PATH")


def require_ollama() -> None:
    if not shutil.which("ollama"):
        _unavailable("ollama is not on PATH")


def run(program: str, *arguments) -> str:
    require()
    done = subprocess.run([program, *map(str, arguments)], capture_output=True, timeout=300)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-2000:]
    return done.stdout.decode()


def real_model(name: str):
    try:
        source = open_model(name)
        source.weight_files()
    except ConfigError as error:
        unreachable = (huggingface_hub.errors.LocalEntryNotFoundError, huggingface_hub.errors.OfflineModeIsEnabled)
        if not isinstance(error.__cause__, unreachable):
            raise
        _unavailable(f"the Hugging Face hub is unreachable, and {name} is not cached")
    return source


def export(folder, path: Path, format: str = "f16") -> Path:
    source = open_model(folder)
    write_gguf(path, source, read_weights(source), format)
    return path


def tokenize(path: Path, text: str) -> list[int]:
    (prompt := path.with_suffix(".txt")).write_bytes(text.encode())
    return json.loads(run("llama-tokenize", "-m", path, "-f", prompt, "--ids", "--no-escape", "--log-disable"))


def logits(path: Path, text: str, context: int = 256) -> tuple[torch.Tensor, torch.Tensor]:
    """The tokens of `text` and a few more, and llama.cpp's logits after each."""
    results = path.with_suffix(".results")
    while len(tokenize(path, text)) % 4:  # llama-results sizes its output without padding, and aborts if any is needed
        text += " a"
    exact = ["-ctk", "f32", "-ctv", "f32", "-fa", "off", "-ngl", "0", "--fit", "off"]
    run("llama-results", "-m", path, "-p", text, "-o", results, "-c", context, "-t", 1, *exact)
    found = {tensor.name: torch.tensor(tensor.data) for tensor in gguf.GGUFReader(results).tensors}
    return found["tokens"].long(), found["logits"].reshape(len(found["tokens"]), -1)
