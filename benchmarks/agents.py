"""The agent libraries against the server: python -m benchmarks.agents [PYTHON]

PYTHON is an interpreter that has the packages which benchmarks/agent_clients.py names. The model's logits are scripted,
so that a failure is the server's or the client's. All else is real: the template, the constraints and the parsing.
"""

import json
import re
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import torch

from lowprec.decoding.backends import as_backend
from lowprec.models import open_model
from lowprec.models.load import load_model
from lowprec.serving import Server
from lowprec.testing import tiny_model

CPU = torch.device("cpu")


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def wanted_answers(prompt):
    """What a capable model would write, best first. Only a tool's result tells it of the 17 degrees."""
    degrees = 17 if "seventeen" in prompt else 0
    if '"temperature"' in prompt and not degrees:
        return [call("temperature", city="Oslo")]
    if output_tool := re.search('"(final_result|Weather)", "(description|parameters)', prompt):
        return [call(output_tool[1], degrees=degrees)]
    return [f"{degrees} degrees", json.dumps({"degrees": degrees})]


def scripted(source):
    backend, tokenizer = as_backend(load_model(source, CPU, torch.float32)), source.tokenizer

    def logits(ids):
        prompt, _, written = tokenizer.decode(ids).rpartition("<|im_start|>assistant\n")
        row = torch.zeros(len(tokenizer))
        for rank, answer in enumerate(wanted_answers(prompt)):
            if answer.startswith(written):
                row[tokenizer.encode(answer[len(written) :] + tokenizer.eos_token)[0]] = 10 - rank
        return row

    backend._compute = lambda work, last: torch.stack([logits(each.ids) for each in work])
    return backend


def main():
    with tempfile.TemporaryDirectory() as folder:
        source = open_model(tiny_model(folder))
        server = Server(Server.Config(model="scripted", port=0), source, CPU, torch.float32)
        with server.listen() as url:
            (thread := threading.Thread(target=server.run, args=[scripted(source)])).start()
            try:
                python, script = (sys.argv[1:] or [sys.executable])[0], Path(__file__).with_name("agent_clients.py")
                # -P, or this file would hide the SDK's package of the same name.
                raise SystemExit(subprocess.run([python, "-P", script, f"{url}/v1"], timeout=300).returncode)
            finally:
                server.stop()
                thread.join()


if __name__ == "__main__":
    main()
