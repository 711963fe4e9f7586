"""Describe the public names, config keys and command-line flags of whichever lowprec is installed, as plain data."""

import contextlib
import dataclasses
import importlib
import inspect
import io
import re
import typing

# Every name in the release's docs, by module.
PUBLIC = {
    "lowprec": "ConfigError RunError accelerate convert dtype_support get_device get_dtype run",
    "lowprec.compression": (
        "QuantizerConfig calibration_windows compare measuring_windows overlap peak_memory quantized_weights"
    ),
    "lowprec.config": "Output RecipeConfig announce check_output command_line open_output",
    "lowprec.data": "DatasetConfig Example Examples load_examples prompt_ids read_records",
    "lowprec.decoding": "Chat Decoder Sampling check_prompt stream",
    "lowprec.distributed": "all_gather all_reduce all_to_all all_to_all_single compress_gradients reduce_scatter",
    "lowprec.graph": "Graph edge_softmax gather_mm gsddmm gspmm segment_mm segment_reduce",
    "lowprec.models": "ModelSource load_for_decoding load_model open_model",
    "lowprec.models.gguf": "check_exportable ollama_command write_gguf write_modelfile",
    "lowprec.nn.functional": "linear",
    "lowprec.notices": "is_main_process notice",
    "lowprec.optim": "AdamW LossScaler RowwiseAdagrad",
    "lowprec.quant": "Blocks dequantize parse_format quantize",
    "lowprec.sparse": "EmbeddingBag rowwise_adagrad_",
    "lowprec.testing": "tiny_model",
    "lowprec.training": "Run TrainingConfig evaluate save_results train",
}
RECIPES = ("finetune", "quantize", "generate", "evaluate")
COMMANDS = ("run", "ls", "cp", "cat", "validate", "preview", "download", "doctor")


def find(dotted):
    """The object with this name, such as `lowprec.training:Run.start`."""
    module, _, path = dotted.partition(":")
    found = importlib.import_module(module)
    for name in path.split("."):
        found = getattr(found, name)
    return found


def _default(value):
    """A default as text, or "..." where its text would be particular to one process."""
    plain = isinstance(value, bool | int | float | str | tuple | None) or type(value).__module__ == "torch"
    return repr(value) if plain else "..."


def parameters(function):
    """Each as "name KIND" or "name KIND default". A property or an exception has none."""
    if not callable(function) or (inspect.isclass(function) and issubclass(function, Exception)):
        return []
    return [
        f"{each.name} {each.kind.name}" + ("" if each.default is each.empty else f" {_default(each.default)}")
        for each in inspect.signature(function).parameters.values()
    ]


def _members(cls):
    """The methods and properties that lowprec itself gives a class."""
    ours = [base for base in cls.__mro__ if base.__module__.startswith("lowprec")]
    fields = {field.name for field in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else set()
    return sorted({name for base in ours for name in vars(base) if not name.startswith("_")} - fields)


def signatures():
    found = {}
    for module, names in PUBLIC.items():
        for dotted in (f"{module}:{name}" for name in names.split()):
            found[dotted] = parameters(value := find(dotted))
            for member in _members(value) if inspect.isclass(value) else []:
                found[f"{dotted}.{member}"] = parameters(getattr(value, member))
    return found


def config_keys(section, prefix=""):
    """The default of each key of a config dataclass, by dotted name."""
    found, types = {}, typing.get_type_hints(section)
    for field in dataclasses.fields(section):
        found[prefix + field.name] = _default(field.default)
        for kind in typing.get_args(types[field.name]) or [types[field.name]]:
            if dataclasses.is_dataclass(kind):
                found |= config_keys(kind, f"{prefix}{field.name}.")
    return found


def flags(command):
    """The options that `tune COMMAND --help` lists."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert find("lowprec.cli:main")([command, "--help"]) == 0
    return sorted(set(re.findall(r"(?<![\w-])--?[a-z][a-z-]*", printed.getvalue())))


def describe():
    return {
        "signatures": signatures(),
        "keys": {recipe: config_keys(find(f"lowprec.recipes.{recipe}:Config")) for recipe in RECIPES},
        "flags": {command: flags(command) for command in COMMANDS},
    }
