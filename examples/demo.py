"""Fine-tune SmolLM2-135M-Instruct in bf16, quantize it to GGUF, and ask it a question before and after.

The bundled data is synthetic. It teaches one style of answer, and does not hold this question.
"""

import shlex
import subprocess
import sys

QUESTION = "prompt=Why do we wear coats in winter?"


def tune(title, *words):
    print(f"\n== {title}\n$ tune run {shlex.join(words)}", flush=True)
    if code := subprocess.run([sys.executable, "-m", "lowprec", "run", *words]).returncode:
        sys.exit(code)


if __name__ == "__main__":
    tuned, gguf, again = "runs/demo/tuned", "runs/demo/gguf", "overwrite=true"
    tune("Before", "generate", QUESTION, "max_new_tokens=48")
    tune("Fine-tune", "finetune", "dataset_val.source=sample_val", f"output_dir={tuned}", again)
    tune("Quantize", "quantize", f"model={tuned}", f"output_dir={gguf}", again)
    tune("After", "generate", f"model={gguf}/model.gguf", QUESTION, "max_new_tokens=48")
