"""The runs that the fixtures record. Each works in a folder that holds `model/` and `train.jsonl`."""

import lowprec

FINETUNES = {
    "full": [],
    "lora": ["lora.rank=4"],
    "qlora": ["lora.rank=4"],
    "qat": [],
}
QUANTIZERS = {
    "rtn-q8_0": ["quantizer.format=q8_0"],
    "rtn-iq4_nl": ["quantizer.format=iq4_nl", "quantizer.method=rtn"],
    "gptq-q4_0": ["quantizer.format=q4_0", "quantizer.method=gptq", "calibration.source=train.jsonl"],
    "distill-q4_0": [
        *("quantizer.format=q4_0", "quantizer.method=distill", "quantizer.distill_tokens=1024"),
        "calibration.source=train.jsonl",
    ],
}
STEPS, SAVED_STEP = 4, 2


def finetune(config, output_dir, *more, recipe="finetune"):
    settings = ["model=model", "dataset.source=train.jsonl", f"max_steps={STEPS}", "optimizer.lr=1e-3", "device=cpu"]
    return lowprec.run(recipe, config, [*settings, *FINETUNES[config], f"output_dir={output_dir}", *more])


def quantize(name, output_dir, recipe="quantize"):
    settings = ["model=model", "dataset_val.source=held_out.jsonl", "device=cpu", f"output_dir={output_dir}"]
    return lowprec.run(recipe, "quantization", [*settings, *QUANTIZERS[name]])


def sample(model, recipe="generate"):
    settings = ["prompt=what is 3?", "max_new_tokens=12", "temperature=0.8", "top_k=20", "top_p=0.9", "seed=1"]
    return lowprec.run(recipe, "generation", [f"model={model}", *settings, "device=cpu", "dtype=fp32"])["completion"]


def loss(model, *more, recipe="evaluate"):
    settings = [f"model={model}", "dataset.source=held_out.jsonl", "device=cpu", "dtype=fp32"]
    return lowprec.run(recipe, "evaluation", [*settings, *more])["loss"]
