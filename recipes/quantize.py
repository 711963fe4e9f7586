"""Write a model as one GGUF file for llama.cpp and Ollama, and measure what that cost."""

import time
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from lowprec import ConfigError, get_device, get_dtype
from lowprec.compression import (
    QuantizerConfig,
    calibration_windows,
    compare,
    measuring_windows,
    overlap,
    peak_memory,
    quantized_weights,
)
from lowprec.config import RecipeConfig, announce, check_output, command_line, open_output
from lowprec.data import DatasetConfig
from lowprec.models import ModelSource, open_model
from lowprec.models.gguf import check_exportable, ollama_command, write_gguf, write_modelfile
from lowprec.notices import notice


@dataclass
class Config(RecipeConfig):
    quantizer: QuantizerConfig = field(default_factory=QuantizerConfig)
    calibration: DatasetConfig | None = None
    dataset_val: DatasetConfig | None = None
    system: str | None = field(default=None, metadata={"verbatim": True})


def prepare(cfg: Config) -> tuple[ModelSource, Tensor | None, Tensor]:
    """Make every check that needs no weights, and tokenize the text to calibrate and to measure on."""
    check_output(cfg)
    source = open_model(cfg.model, cfg.adapter, cfg.trust_remote_code)
    check_exportable(source, cfg.system)
    cfg.quantizer.check(source)
    calibration = calibration_windows(source, cfg.calibration)
    held_out = measuring_windows(source, cfg.dataset_val)
    source.check_tokens(() if calibration is None else calibration, "The calibration text")
    source.check_tokens(held_out, "The text to measure on")
    if calibration is not None and cfg.quantizer.chosen_method == "rtn":
        notice("rtn takes no calibration text, so it is not used. quantizer.method=gptq would use it.")
    elif calibration is not None and overlap(calibration, held_out):
        raise ConfigError("dataset_val is the calibration text, which would flatter the result. Give other text.")
    return source, calibration, held_out


def check(cfg: Config) -> dict[str, Any]:
    dtype = get_dtype(cfg.dtype, get_device(cfg.device))
    source, calibration, _ = prepare(cfg)
    return {
        "parameters": source.parameter_count,
        "peak_memory_bytes": peak_memory(source, cfg.quantizer, calibration, dtype),
    }


def main(cfg: Config) -> dict[str, Any]:
    device = get_device(cfg.device)
    dtype = get_dtype(cfg.dtype, device)
    source, calibration, held_out = prepare(cfg)
    announce(device, dtype)

    with open_output(cfg, "quantize", models=[source]) as output:
        began, path = time.perf_counter(), output.path / "model.gguf"
        report: dict[str, Any] = {"format": cfg.quantizer.format, "method": cfg.quantizer.chosen_method}
        notice(f"Quantizing {cfg.model} to {report['format']} with {report['method']}.")
        weights = quantized_weights(source, cfg.quantizer, calibration, device, dtype, cfg.seed)
        report |= write_gguf(path, source, weights, cfg.quantizer.format)
        write_modelfile(output.path, source, cfg.system)
        report |= compare(source, open_model(str(path)), held_out, device)
        report["seconds"] = time.perf_counter() - began
        output.write_report(report)

    print(f"{path}: {report['bytes'] / 1e6:.1f} MB, {report['bits_per_weight']:.2f} bits per weight")
    print(
        f"Against the original on {report['measured_tokens']:,} tokens: KL divergence {report['kl_divergence']:.4f}, "
        f"same top token {report['top1_agreement']:.1%}"
    )
    if wide := report["unquantized_tensors"]:
        print(f"Left in 16 bits, as their width is not a multiple of 32: {len(wide)} tensor(s), such as {wide[0]}")
    notice(f"For Ollama: {ollama_command(output.path)}")
    system = [f"system={cfg.system}"] if cfg.system else []
    notice(f"Next: {command_line('generate', f'model={output.path}', *system)}")
    return report
