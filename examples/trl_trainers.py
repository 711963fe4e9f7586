"""TRL's own trainers on lowprec's kernels, by the two marked lines. Needs `pip install trl`.

    python examples/trl_trainers.py [MODEL]

`tune run finetune --config dpo` is faster still, since it computes a pair's prompt once and holds no second model.
"""

import sys
import tempfile

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import DPOConfig, DPOTrainer

import lowprec

PAIRS = [
    {"prompt": "The capital of France is", "chosen": " Paris.", "rejected": " hard to say."},
    {"prompt": "Two and two make", "chosen": " four.", "rejected": " a number."},
]


def load(name):
    return lowprec.accelerate(AutoModelForCausalLM.from_pretrained(name), torch.bfloat16)  # added


def main(name="HuggingFaceTB/SmolLM2-135M-Instruct"):
    model = load(name)
    optimizer = lowprec.optim.AdamW(model.parameters(), lr=2e-5)  # added; GRPOTrainer and SFTTrainer take it alike
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"report_to": [], "save_strategy": "no", "logging_steps": 1}
        # bf16=False: the model is in bf16 already, and needs no autocast.
        settings = DPOConfig(folder, max_steps=4, bf16=False, gradient_checkpointing=False, **quiet)
        trainer = DPOTrainer(
            model,
            load(name),
            settings,
            train_dataset=Dataset.from_list(PAIRS),
            processing_class=AutoTokenizer.from_pretrained(name),
            optimizers=(optimizer, None),
        )
        trainer.train()
    return [line["loss"] for line in trainer.state.log_history if "loss" in line]


if __name__ == "__main__":
    main(*sys.argv[1:])
