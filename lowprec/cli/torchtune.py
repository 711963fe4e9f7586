"""Translate torchtune's recipe names, configs and overrides into ours.

Each step takes the keys that it understands out of the torchtune tree. A key that is left over passes through if it
is one of ours, and is otherwise refused, since it might change what is learned.
"""

import difflib
from pathlib import Path
from typing import Any

from lowprec.config.interpolation import interpolate
from lowprec.config.parse import merge
from lowprec.config.schema import Key, Tree, paths
from lowprec.config.values import NULLS, convert
from lowprec.config.yaml_text import Unquoted
from lowprec.errors import ConfigError

# Its finetune recipes, each with the built-in config that stands in when none is given.
ALIASES = {
    "full_finetune_single_device": "full",
    "full_finetune_distributed": "full",
    "lora_finetune_single_device": "lora",
    "lora_finetune_distributed": "lora",
    "lora_dpo_single_device": "dpo",
    "lora_dpo_distributed": "dpo",
    "full_dpo_distributed": "dpo",
    "knowledge_distillation_single_device": "distillation",
    "knowledge_distillation_distributed": "distillation",
    "qat_single_device": "qat",
    "qat_distributed": "qat",
    "qat_lora_finetune_distributed": "qat",
}
_DATASETS: dict[str, Tree] = {
    "alpaca_dataset": {"source": "tatsu-lab/alpaca", "train_on_input": True},
    "alpaca_cleaned_dataset": {"source": "yahma/alpaca-cleaned", "train_on_input": True},
    "samsum_dataset": {"source": "Samsung/samsum", "column_map": {"input": "dialogue", "output": "summary"}},
    "slimorca_dataset": {"source": "Open-Orca/SlimOrca-Dedup"},
    "instruct_dataset": {"column_map": {"input": "input", "output": "output"}},
    "chat_dataset": {},
    "preference_dataset": {},
    "hh_rlhf_helpful_dataset": {"source": "RLHFlow/HH-RLHF-Helpful-standard"},
    "stack_exchange_paired_dataset": {
        "source": "lvwerra/stack-exchange-paired",
        "column_map": {"input": "question", "chosen": "response_j", "rejected": "response_k"},
    },
    "text_completion_dataset": {"column_map": {"text": "text"}},
}
_DATASET_KEYS = {"new_system_prompt": "system", "subset": "name"}
_LOGGERS = {"DiskLogger": None, "StdoutLogger": None, "TensorBoardLogger": "tensorboard", "WandBLogger": "wandb"}
_LOSSES = ("CEWithChunkedOutputLoss", "LinearCrossEntropyLoss", "CrossEntropyLoss")
# These affect only speed, memory or logs, or repeat what the Hugging Face folder says.
_HARMLESS = (
    *("enable_activation_offloading", "fsdp_cpu_offload", "fsdp.cpu_offload", "fsdp_reshard_after_forward"),
    *("custom_sharded_layers", "tensor_parallel_dim", "tensor_parallel_plan", "low_cpu_ram", "ac_mode", "ac_option"),
    *("enable_kv_cache", "log_peak_memory_stats", "log_level", "optimizer.fused", "optimizer.foreach"),
    *(
        "loss.num_output_chunks",
        "kd_loss.num_output_chunks",
        "checkpointer.safe_serialization",
        "enable_async_checkpointing",
        "batch_size_val",
    ),
)
_REDUNDANT = (
    *("checkpointer.checkpoint_files", "checkpointer.model_type", "tokenizer.path", "tokenizer._component_"),
    *("tokenizer.merges_file", "tokenizer.merges_path", "tokenizer.vocab_path"),
)


def is_torchtune(tree: Tree) -> bool:
    return "checkpointer" in tree or (isinstance(tree.get("model"), dict) and "_component_" in tree["model"])


def recipe_of(tree: Tree) -> str:
    """Which of our recipes a torchtune config is for, since it does not say."""
    return "finetune" if "dataset" in tree else "generate" if "prompt" in tree else "quantize"


def _leaves(tree: Tree, prefix: str = "") -> Tree:
    leaves: Tree = {}
    for name, value in tree.items():
        unset = isinstance(value, Unquoted) and value in NULLS
        nested = isinstance(value, dict)
        leaves |= _leaves(value, f"{prefix}{name}.") if nested else {prefix + name: None if unset else value}
    return leaves


def _is_off(value: Any) -> bool:
    return value is None or str(value).lower() == "false"


class Translation:
    """`.ours` holds the equivalent config's dotted keys, and `.notes` what differs from torchtune."""

    def __init__(self, recipe: str, schema: Any, file: Tree, overrides: list[str]) -> None:
        self.ours: Tree = {}
        self.notes: list[str] = []
        self._refused: list[str] = []
        self._theirs = self._resolve(file, overrides)
        self._model(training=recipe == "finetune")
        {"finetune": self._finetune, "quantize": self._quantize, "generate": self._generate}[recipe]()
        for name in _REDUNDANT:
            self._drop(name)
        self._ignore(*_HARMLESS)
        self._pass_through(list(paths(schema)), variables=str(file) + str(overrides))
        if self._refused:
            raise ConfigError("Cannot translate this torchtune config:\n  " + "\n  ".join(self._refused))

    def _resolve(self, file: Tree, overrides: list[str]) -> Tree:
        def spelled_out(override: str) -> str:
            """In torchtune, `optimizer=X` is short for `optimizer._component_=X`."""
            name, _, value = override.partition("=")
            if name == "model" and not value.startswith("torchtune."):
                return f"checkpointer.checkpoint_dir={value}"
            is_component = isinstance(file.get(name), dict) and "_component_" in file[name] and value not in NULLS
            return f"{name}._component_={value}" if is_component else override

        # A prompt is never parsed or interpolated.
        typed = [override for override in overrides if override.startswith("prompt.") and "=" in override]
        tree = merge(Key(Any), file, [spelled_out(override) for override in overrides if override not in typed])
        prompt = _leaves({"prompt": tree.pop("prompt", None)}) | dict(override.split("=", 1) for override in typed)
        return _leaves(interpolate(tree, tree, Key(Any))) | prompt

    def _take(self, name: str, default: Any = None) -> Any:
        value = self._theirs.pop(name, None)
        return default if value is None else value

    def _component(self, section: str) -> str:
        return str(self._take(f"{section}._component_", ""))

    def _drop(self, name: str) -> Tree:
        """Take a key, or all the keys of a section."""
        return {key: self._theirs.pop(key) for key in list(self._theirs) if f"{key}.".startswith(f"{name}.")}

    def _ignore(self, *names: str) -> None:
        ignored = [name for name in names if not all(map(_is_off, self._drop(name).values()))]
        if ignored:
            self.notes.append(f"Ignored, as what is learned stays the same: {', '.join(ignored)}.")

    def _refuse(self, section: str, message: str) -> None:
        self._drop(section)
        self._refused.append(message)

    def _pass_through(self, declared: list[str], variables: str) -> None:
        for name, value in self._theirs.items():
            if name in declared or name.rpartition(".")[0].endswith(".column_map"):
                self.ours |= {} if value is None else {name: value}
            elif not _is_off(value) and f"${{{name}}}" not in variables:
                near = difflib.get_close_matches(name, declared, n=1, cutoff=0.8)
                remedy = f"Did you mean {near[0]}? If not, remove" if near else "Remove"
                self._refused.append(f"{name}={value!s:.60} has no equivalent. {remedy} it with ~{name}.")

    def _model(self, training: bool) -> None:
        checkpointer, builder = self._component("checkpointer"), self._component("model")
        self.ours["model"] = self._take("checkpointer.checkpoint_dir")
        if not checkpointer.endswith("FullModelHFCheckpointer") or self.ours["model"] is None:
            self._refused.append(
                f"checkpointer ({checkpointer or 'none'}) must read a Hugging Face folder. Set "
                "checkpointer=torchtune.training.FullModelHFCheckpointer checkpointer.checkpoint_dir=FOLDER."
            )
        folder = self._take("checkpointer.output_dir")
        self.ours["output_dir"] = folder or self._theirs.get("output_dir")
        self._drop("output_dir")
        if not builder.startswith("torchtune.models.") or any(k in builder for k in ("vision", "reward", "classifier")):
            self._drop("tokenizer")
            self._refuse("model", f"model ({builder or 'none'}) is not one of torchtune's text models.")
        elif "lora_" in builder.rpartition(".")[2] and training:
            self._lora(builder)

    def _lora(self, builder: str) -> None:
        attention = convert(self._take("model.lora_attn_modules", []), list[str], "model.lora_attn_modules")
        targets = ["o_proj" if name == "output_proj" else name for name in attention]
        if not _is_off(self._take("model.apply_lora_to_mlp")):
            targets += ["gate_proj", "up_proj", "down_proj"]
        if ".phi" in builder and "lora.targets" not in self._theirs:
            self._refused.append(
                "model.lora_attn_modules names layers that Hugging Face's Phi models fuse. Choose among the fused "
                "ones, as in lora.targets=qkv_proj,o_proj,gate_up_proj,down_proj."
            )
        self.ours["lora.targets"] = targets
        for name, default in (("rank", 8), ("alpha", 16), ("dropout", 0.0)):
            self.ours[f"lora.{name}"] = self._take(f"model.lora_{name}", default)
        if not _is_off(self._take("model.quantize_base", "qlora_" in builder)):
            self.ours["lora.base_format"] = "iq4_nl"
            self.notes.append("The frozen NF4 base becomes iq4_nl, GGUF's non-linear 4-bit format.")

    def _int4(self, key: str) -> None:
        quantizer = self._component("quantizer")
        if "Int4" not in quantizer:
            self._refuse("quantizer", f"quantizer ({quantizer or 'none'}) has no equivalent; the int4 ones do.")
            return
        self._drop("quantizer.groupsize")
        self.ours[key] = "q4_0"
        self.notes.append(f"{quantizer.rpartition('.')[2]} becomes q4_0: 4-bit weights, always in groups of 32.")

    def _quantize(self) -> None:
        self._int4("quantizer.format")

    def _generate(self) -> None:
        self.ours |= {"output_dir": None, "prompt": self._take("prompt.user"), "system": self._take("prompt.system")}
        self._ignore("tokenizer.max_seq_len")
        if self._component("quantizer"):
            self._refuse("quantizer", "quantizer reads torchao's files. Set quantizer=null, or use model=FILE.gguf.")

    def _finetune(self) -> None:
        length = self._take("tokenizer.max_seq_len")
        for section in ("dataset", "dataset_val"):
            self._dataset(section, length)
        self._optimizer()
        schedule = self._component("lr_scheduler")
        if schedule and not schedule.endswith("get_cosine_schedule_with_warmup"):
            self._refuse("lr_scheduler", f"lr_scheduler ({schedule}) has no equivalent. Use the cosine one, or none.")
        self.ours["lr_scheduler.name"] = "cosine" if schedule else "constant"
        self.ours["lr_scheduler.num_warmup_steps"] = self._take("lr_scheduler.num_warmup_steps", 0)
        self._objective()
        if "quantizer._component_" in self._theirs:
            self._int4("qat.format")
            if "lora.rank" in self.ours:
                self._refused.append(
                    "quantizer with LoRA has no equivalent. To train the adapter on a 4-bit base instead, "
                    "set ~quantizer lora.base_format=q4_0."
                )
        logger = self._component("metric_logger").rpartition(".")[2]
        if _LOGGERS.get(logger):
            self.ours["metric_logger"] = _LOGGERS[logger]
        settings = [name for name in self._drop("metric_logger") if name != "metric_logger"]
        if unused := [*([logger] if logger and logger not in _LOGGERS else []), *settings]:
            self.notes.append(f"Metrics go to metrics.jsonl in output_dir; ignored: {', '.join(unused)}.")
        if not _is_off(self._drop("profiler").get("profiler.enabled")):
            self.notes.append("Ignored, as what is learned stays the same: profiler.")
        if not _is_off(self._theirs.get("resume_from_checkpoint")):
            self.notes.append("resume_from_checkpoint continues from lowprec's checkpoints only, not torchtune's.")

    def _objective(self) -> None:
        loss = self._component("loss")
        if loss.endswith(".DPOLoss"):
            self.ours["dpo.beta"] = self._take("loss.beta", 0.1)
            if convert(self._take("loss.label_smoothing", 0), float, "loss.label_smoothing"):
                self._refused.append("loss.label_smoothing has no equivalent. Set it to 0.")
            reference = self._drop("ref_checkpointer").get("ref_checkpointer.checkpoint_dir")
            if reference and Path(reference) != Path(self.ours["model"] or ""):
                self._refused.append("ref_checkpointer must be the model that is trained, which is dpo's reference.")
        elif loss and loss.rpartition(".")[2] not in _LOSSES:
            self._refuse("loss", f"loss ({loss}) has no equivalent. Cross-entropy and DPOLoss do.")
        if divergence := self._component("kd_loss"):
            if "ForwardKL" not in divergence:
                self._refuse("kd_loss", f"kd_loss ({divergence}) has no equivalent. The forward KL divergence does.")
            teacher = self._drop("teacher_checkpointer")
            if not str(teacher.get("teacher_checkpointer._component_")).endswith("FullModelHFCheckpointer"):
                self._refused.append("teacher_checkpointer must be a FullModelHFCheckpointer.")
            self._drop("teacher_model")  # its folder says what it is
            self.ours["distillation.teacher"] = teacher.get("teacher_checkpointer.checkpoint_dir")
            self.ours["distillation.ratio"] = self._take("kd_ratio", 0.5)

    def _dataset(self, section: str, length: Any) -> None:
        if isinstance(self._theirs.get(section), list):
            self._refuse(section, f"{section} lists several datasets. Put their files in one folder, as its source.")
        if not (component := self._component(section)):
            return
        builder = component.rpartition(".")[2]
        if builder not in _DATASETS or not component.startswith("torchtune.datasets."):
            self._refuse(section, f"{section} ({component}) has no equivalent. These do: {', '.join(_DATASETS)}.")
            return
        ours = _leaves(_DATASETS[builder]) | {"max_seq_len": length}
        ours |= {our: self._take(f"{section}.{their}") for their, our in _DATASET_KEYS.items()}
        ours["column_map.messages"] = self._take(f"{section}.conversation_column")
        ours["column_map.text"] = self._take(f"{section}.column", ours.get("column_map.text"))
        if prompts := self._take(f"{section}.column_map.prompt"):  # a preference dataset's name for the input
            ours["column_map.input"] = prompts
        source = self._take(f"{section}.source", ours.get("source"))
        if source in ("json", "csv", "text", "parquet"):  # the `datasets` library's names for local files
            files = self._take(f"{section}.data_files") or self._take(f"{section}.data_files.train")
            source = files[0] if isinstance(files, list) and len(files) == 1 else files
            source = source or self._take(f"{section}.data_dir")
        if not isinstance(source, str):
            self._refused.append(f"{section} needs one source: a hub name, or a file, folder or glob in data_files.")
        self._drop(f"{section}.conversation_style")  # recognised from the data
        if not _is_off(self._take(f"{section}.packed")):
            self._refused.append(
                f"{section}.packed=True changes how many examples make a step. Set it to False: lowprec computes no "
                "padding either way."
            )
        if builder == "text_completion_dataset":
            if _is_off(self._take(f"{section}.add_eos", True)):
                self._refused.append(f"{section}.add_eos=False has no equivalent: every document gets an end token.")
            self.notes.append("Long texts are cut into windows, where torchtune truncates them.")
        else:
            preamble = ", without the Alpaca preamble" if builder.startswith("alpaca") else ""
            self.notes.append(f"{section} is written with the model's own chat template{preamble}; see `tune preview`.")
        self.ours |= {f"{section}.{k}": v for k, v in (ours | {"source": source}).items() if v is not None}

    def _optimizer(self) -> None:
        component = self._component("optimizer")
        library, name = component.partition(".")[0], component.rpartition(".")[2]
        if library in ("torch", "bitsandbytes", "torchao") and name.removeprefix("Paged").startswith("AdamW"):
            for key, default in (("lr", 1e-3), ("betas", [0.9, 0.999]), ("eps", 1e-8), ("weight_decay", 0.01)):
                self.ours[f"optimizer.{key}"] = self._take(f"optimizer.{key}", default)
            small = name.endswith(("4bit", "8bit", "Fp8"))
            self.ours |= {"optimizer.state_bits": 8} if small else {}
            self.notes.append(f"{component} becomes lowprec's AdamW{' with 8-bit state' if small else ''}.")
        elif library == "torch":
            self.ours["optimizer._component_"] = component
            self.ours |= self._drop("optimizer")
        else:
            self._refuse("optimizer", f"optimizer ({component or 'none'}) has no equivalent. Use an AdamW, or torch's.")
