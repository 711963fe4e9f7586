"""A plain transformers loop, moved to fast bf16 by the two marked lines.

python examples/own_loop.py [MODEL]
"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import lowprec

TEXTS = ["The lighthouse keeper counted eleven ships before dawn.", "Bread rises because yeast makes gas."]


def main(name="HuggingFaceTB/SmolLM2-135M-Instruct"):
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).train()
    model = lowprec.accelerate(model, torch.bfloat16)  # added
    optimizer = lowprec.optim.AdamW(model.parameters(), lr=1e-4)  # was torch.optim.AdamW
    # With transformers' Trainer, pass them as Trainer(model=model, optimizers=(optimizer, None), ...).

    losses = []
    for step, text in enumerate(TEXTS * 4):
        ids = tokenizer(text, return_tensors="pt").input_ids
        loss = model(ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        print(f"step {step + 1}: loss {losses[-1]:.3f}")
    return losses


if __name__ == "__main__":
    main(*sys.argv[1:])
