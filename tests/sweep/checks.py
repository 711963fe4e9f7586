"""What each recipe must do on one model, against transformers' own class for it and against PEFT."""

import copy
import json
from pathlib import Path

import peft
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

import lowprec
from lowprec.adapters.peft_folder import read_adapter
from lowprec.chat.stop_tokens import stop_tokens
from lowprec.data import DatasetConfig
from lowprec.data.load import load_examples
from lowprec.models import open_model
from tests.numbers import error
from tests.sweep import tiny
from tests.training.outputs import report

CHECKS = ("full", "bf16", "lora", "qlora", "generate")
_TEXTS = ["what is it that you are to the user, and how is this for that system in 2024?", "it is the one"]
_NEW_TOKENS, _LORA_SCALE = 8, 2.0
_OTHER_PARTS = ("vision", "visual", "audio", "image", "projector")


class Case:
    """Training takes one step of plain SGD, so what it saves shows its gradient."""

    def __init__(self, kind: str, root: Path) -> None:
        self.kind, self.root, self.data = kind, root, root / "data.jsonl"
        self.base = tiny.build(kind, root / "base")
        self.data.write_text("".join(json.dumps({"text": text}) + "\n" for text in _TEXTS))

    def open(self) -> None:
        self.tokenizer = open_model(self.base).tokenizer
        self.examples = list(load_examples(DatasetConfig(str(self.data)), self.tokenizer, None))

    def stock(self, folder: Path):
        model, info = tiny.stock_class(self.kind).from_pretrained(
            folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
        )
        assert not (info["missing_keys"] or info["unexpected_keys"]), info
        for module in model.modules():  # loading thaws these fixed tables
            if "SinusoidalPositionalEmbedding" in type(module).__name__:
                module.requires_grad_(False)
        return getattr(model, "thinker", model)

    def loss(self, model) -> torch.Tensor:
        logits = [model(input_ids=each.input_ids[None], use_cache=False).logits[0, :-1] for each in self.examples]
        return F.cross_entropy(torch.cat(logits), torch.cat([each.labels[1:] for each in self.examples]))

    def measure_stock(self) -> None:
        self.model = self.stock(self.base)
        (loss := self.loss(self.model)).backward()
        self.expected = loss.item()
        assert loss.isfinite(), "its loss is not finite"

    def _finetune(self, config: str, *overrides: str) -> Path:
        folder = self.root / f"out-{len(list(self.root.iterdir()))}"
        common = [f"model={self.base}", f"dataset.source={self.data}", f"output_dir={folder}", "device=cpu"]
        common += ["max_steps=1", "keep_last_n_checkpoints=0", "lr_scheduler.num_warmup_steps=0", "~clip_grad_norm"]
        lowprec.run("finetune", config, [*common, *overrides])
        base, result = _stored(self.base), _stored(folder)
        renamed = (base.keys() ^ result.keys()) - _tied_names(self.model)  # a tied tensor goes by any of its names
        assert len(base) == len(result) and not renamed, f"stored names differ: {sorted(renamed)[:4]}"
        others = [key for key in base if any(part in key for part in _OTHER_PARTS) and "language_model" not in key]
        assert not [key for key in others if not torch.equal(base[key], result[key])], "other parts have changed"
        return folder

    def _sgd_step(self, config: str, lr: float) -> Path:
        return self._finetune(config, "dtype=fp32", "optimizer._component_=torch.optim.SGD", f"optimizer.lr={lr}")

    def full(self) -> None:
        folder = self._sgd_step("full", 1)
        _require_close("loss", report(folder)["loss"], self.expected, 1e-4)
        pairs = list(zip(self.model.parameters(), self.stock(folder).parameters(), strict=True))
        step = torch.cat([(before - after).flatten() for before, after in pairs])
        gradient = torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p, _ in pairs])
        _require_close("gradient", step, gradient, 2e-3)

    def bf16(self) -> None:
        _require_close("loss", report(self._finetune("full", "dtype=bf16"))["loss"], self.expected, 0.03)

    def lora(self) -> None:
        folder = self._sgd_step("lora", 1)
        _require_close("loss", report(folder)["loss"], self.expected, 1e-4)
        self._check_lora_gradient(folder, self.model, 1)
        with torch.no_grad():
            merged = self.loss(self.stock(folder))
            self._check_with_peft(folder / "adapter", merged)

    def _check_with_peft(self, adapter: Path, expected: torch.Tensor) -> None:
        model = tiny.stock_class(self.kind).from_pretrained(self.base, attn_implementation="eager")
        try:
            theirs = peft.PeftModel.from_pretrained(model, adapter)
        except ValueError as refusal:
            if "incompatible with Mamba-based models" in str(refusal):  # it adapts none of their output layers
                return
            raise
        loss = self.loss(getattr(theirs, "thinker", theirs))
        if error(loss, expected) < 1e-4 or self._peft_reads_its_own(theirs):
            _require_close("loss under PEFT", loss, expected, 1e-4)

    def _peft_reads_its_own(self, theirs) -> bool:
        """For a few types, PEFT renames an adapter's tensors as it loads them, and then finds no place for them."""
        for name, parameter in theirs.named_parameters():
            if "lora_B" in name:
                parameter.fill_(0.05)
        theirs.save_pretrained(self.root / "peft")
        model = tiny.stock_class(self.kind).from_pretrained(self.base, attn_implementation="eager")
        again = peft.PeftModel.from_pretrained(model, self.root / "peft")
        return all(parameter.any() for name, parameter in again.named_parameters() if "lora_B" in name)

    def qlora(self) -> None:
        lr = 1e-12  # so that the merged model is the rounded base
        folder = self._sgd_step("qlora", lr)
        (loss := self.loss(rounded := self.stock(folder))).backward()
        _require_close("loss", report(folder)["loss"], loss, 1e-4)
        self._check_lora_gradient(folder, rounded, lr)

    @torch.no_grad()
    def _layers_that_run(self, stock) -> dict:
        """An adapter has no effect on a layer whose weight the model multiplies by without calling it."""
        called, training = set(), copy.deepcopy(stock).train()  # Gemma 3n does so only in training
        with torch.nn.modules.module.register_module_forward_pre_hook(lambda module, _: called.add(module)):
            self.loss(training)
        return {name: stock.get_submodule(name) for name, module in training.named_modules() if module in called}

    def _check_lora_gradient(self, folder: Path, stock, lr: float) -> None:
        """B starts at zero, so its gradient is the whole weight's, times A."""
        layers, steps, gradients = self._layers_that_run(stock), [], []
        for name, update in read_adapter(folder / "adapter").updates.items():
            owner, _, attribute = name.removeprefix("thinker.").rpartition(".")
            if (layer := layers.get(owner)) is None:  # or it is the copy for the text-only class
                continue
            weight, count = getattr(layer, attribute), update.experts or 1
            whole = torch.zeros_like(weight) if weight.grad is None else weight.grad
            whole = whole.T if type(layer).__name__ == "Conv1D" else whole
            gradients.append((_LORA_SCALE * whole @ update.down.unflatten(0, (count, -1)).mT).flatten())
            steps.append(-update.up.flatten() / lr)
        _require_close("gradient", torch.cat(steps), torch.cat(gradients), 2e-3)

    @torch.no_grad()
    def generate(self) -> None:
        settings = [f"model={self.base}", f"prompt={_TEXTS[0]}", "chat=false", "dtype=fp32", "device=cpu"]
        lengths = [f"min_new_tokens={_NEW_TOKENS}", f"max_new_tokens={_NEW_TOKENS}"]
        ours = _whole_characters(lowprec.run("generate", None, [*settings, *lengths])["completion"])
        source, prompt, new = open_model(self.base), self.tokenizer(_TEXTS[0]).input_ids, []
        barred = stop_tokens(self.tokenizer, source.generation_config)
        barred += range(len(self.tokenizer), source.embedding_rows)
        for _ in range(_NEW_TOKENS):  # with no cache, which some types get wrong
            logits = self.model(input_ids=torch.tensor([prompt + new]), use_cache=False).logits[0, -1]
            new.append(int(logits.index_fill(0, torch.tensor(barred), -torch.inf).argmax()))
        if ours != (expected := self._text(new)):  # in Moshi, only the cache has the sliding window
            options = {"max_new_tokens": _NEW_TOKENS, "do_sample": False, "suppress_tokens": barred}
            cached = self.model.generate(torch.tensor([prompt]), **options)[0, len(prompt) :]
            assert ours == self._text(cached), f"{ours!r}, not {expected!r}"

    def _text(self, ids) -> str:
        return _whole_characters(self.tokenizer.decode(ids, skip_special_tokens=True))


def _whole_characters(text: str) -> str:
    return text.rstrip("\ufffd").strip()


def _stored(folder: Path) -> dict[str, torch.Tensor]:
    return {key: tensor for file in folder.glob("*.safetensors") for key, tensor in load_file(file).items()}


def _tied_names(model) -> set[str]:
    return {name for pair in model.all_tied_weights_keys.items() for name in pair}


def _require_close(what: str, got, expected, tolerance: float) -> None:
    difference = error(torch.as_tensor(got), torch.as_tensor(expected))
    assert difference < tolerance, f"the {what} is off by {difference:.2g}"
