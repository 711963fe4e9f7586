"""What each recipe must do on one model, against transformers' own class for it and against PEFT."""

import json
from pathlib import Path

import peft
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

import lowprec
from lowprec.data import DatasetConfig, load_examples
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
        base, result = (load_file(each / "model.safetensors") for each in (self.base, folder))
        assert base.keys() == result.keys(), f"stored names differ: {sorted(base.keys() ^ result.keys())[:4]}"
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
        _require_close("loss under PEFT", self.loss(getattr(theirs, "thinker", theirs)), expected, 1e-4)

    def qlora(self) -> None:
        lr = 1e-12  # so that the merged model is the rounded base
        folder = self._sgd_step("qlora", lr)
        (loss := self.loss(rounded := self.stock(folder))).backward()
        _require_close("loss", report(folder)["loss"], loss, 1e-4)
        self._check_lora_gradient(folder, rounded, lr)

    def _check_lora_gradient(self, folder: Path, stock, lr: float) -> None:
        """B starts at zero, so its gradient is the whole weight's, times A."""
        tensors, steps, gradients = load_file(folder / "adapter/adapter_model.safetensors"), [], []
        layers = dict(stock.named_modules())
        for key in (key for key in tensors if key.endswith(".lora_B.weight")):
            name = key.removeprefix("base_model.model.").removeprefix("thinker.").removesuffix(".lora_B.weight")
            if (layer := layers.get(name)) is None:  # the copy for the text-only class
                continue
            whole = torch.zeros_like(layer.weight) if layer.weight.grad is None else layer.weight.grad
            whole = whole.T if type(layer).__name__ == "Conv1D" else whole
            gradients.append((_LORA_SCALE * whole @ tensors[key.replace("lora_B", "lora_A")].T).flatten())
            steps.append(-tensors[key].flatten() / lr)
        _require_close("gradient", torch.cat(steps), torch.cat(gradients), 2e-3)

    @torch.no_grad()
    def generate(self) -> None:
        settings = [f"model={self.base}", f"prompt={_TEXTS[0]}", "chat=false", "dtype=fp32", "device=cpu"]
        ours = lowprec.run("generate", None, [*settings, f"max_new_tokens={_NEW_TOKENS}"])
        prompt, new = self.tokenizer(_TEXTS[0]).input_ids, []
        for _ in range(ours["new_tokens"]):  # with no cache, which some types get wrong
            logits = self.model(input_ids=torch.tensor([prompt + new]), use_cache=False).logits[0, -1]
            new.append(int(logits[: len(self.tokenizer)].argmax()))
        texts = (ours["completion"], self.tokenizer.decode(new, skip_special_tokens=True))
        got, expected = (text.rstrip("\ufffd").strip() for text in texts)  # a character cut short is left out
        assert new and got == expected, f"{got!r}, not {expected!r}"


def _require_close(what: str, got, expected, tolerance: float) -> None:
    difference = error(torch.as_tensor(got), torch.as_tensor(expected))
    assert difference < tolerance, f"the {what} is off by {difference:.2g}"
