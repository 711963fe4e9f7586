"""Teach SmolLM2 to call tools, quantize it, and count the calls that llama-server and Ollama return parsed.

Both programs must be on PATH.
"""

import argparse
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

import lowprec
from benchmarks.servers import Ollama, llama_server, post
from lowprec.chat.prompts import prompt_ids
from lowprec.models import open_model

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# For each tool: its argument, the questions that call for it, values to train on, and values held out.
TASKS = {
    "weather": (
        "city",
        ["What is the weather in {}?", "Is it raining in {}?"],
        ["Paris", "Tokyo", "Lima", "Cairo", "Berlin", "Sydney", "Boston", "Delhi", "Rome", "Seoul"],
        ["Oslo", "Madrid", "Chicago"],
    ),
    "price": (
        "ticker",
        ["What does {} trade at?", "Give me the share price of {}."],
        ["AAPL", "MSFT", "TSLA", "AMZN", "META", "ORCL", "SAP", "BP", "KO", "NKE"],
        ["IBM", "NVDA", "AMD"],
    ),
}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": f"Get the {name}",
            "parameters": {"type": "object", "required": [key], "properties": {key: {"type": "string"}}},
        },
    }
    for name, (key, *_) in TASKS.items()
]


def cases(held_out: bool) -> Iterator[tuple[dict, dict]]:
    """Questions, each with the call that answers it."""
    for name, (key, questions, trained, unseen) in TASKS.items():
        for value in unseen if held_out else trained:
            for question in questions:
                yield {"role": "user", "content": question.format(value)}, {"name": name, "arguments": {key: value}}


def after_result(question: dict, function: dict) -> list[dict]:
    call = {"role": "assistant", "content": "", "tool_calls": [{"id": "1", "type": "function", "function": function}]}
    return [question, call, {"role": "tool", "content": "21", "tool_call_id": "1"}]


def build(folder: Path) -> None:
    answer = {"role": "assistant", "content": "It is 21."}
    records = [{"messages": [*after_result(*case), answer], "tools": TOOLS} for case in cases(held_out=False)]
    (folder / "calls.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    settings = [f"dataset.source={folder / 'calls.jsonl'}", "max_steps=20", "batch_size=2", "optimizer.lr=2e-4"]
    lowprec.run("finetune", "full", [f"model={MODEL}", *settings, f"output_dir={folder / 'tuned'}"])
    lowprec.run("quantize", None, [f"model={folder / 'tuned'}", f"output_dir={folder / 'quantized'}"])


def check(server: str, ask, tokenizer) -> bool:
    """`ask` takes messages, and gives the answer and the number of tokens in its prompt."""
    right = same = answered = 0
    held_out = list(cases(held_out=True))
    for question, function in held_out:
        reply, prompt_tokens = ask([question])
        calls = [call["function"] for call in reply.get("tool_calls") or []]
        for call in calls:
            call["arguments"] = json.loads(text) if isinstance(text := call["arguments"], str) else text
        right += [{key: call[key] for key in function} for call in calls] == [function]
        history = after_result(question, function)
        reply, later_tokens = ask(history)
        answered += "21" in reply["content"]
        ours = [len(prompt_ids(tokenizer, messages, tools=TOOLS)) for messages in ([question], history)]
        same += ours == [prompt_tokens, later_tokens]
    print(
        f"{server}: of {len(held_out)} held-out questions, {right} gave the right parsed call, {answered} an answer "
        f"from its result, and {same} had prompts as long as lowprec's"
    )
    return right == answered == same == len(held_out)


def check_llama_server(folder: Path, tokenizer) -> bool:
    def ask(messages: list[dict]) -> tuple[dict, int]:
        body = {"messages": messages, "tools": TOOLS, "temperature": 0, "max_tokens": 48}
        reply = post(f"{url}/v1/chat/completions", body)
        return reply["choices"][0]["message"], reply["usage"]["prompt_tokens"]

    with llama_server(folder / "quantized/model.gguf", folder) as url:
        return check("llama-server", ask, tokenizer)


def check_ollama(folder: Path, tokenizer) -> bool:
    def ask(messages: list[dict]) -> tuple[dict, int]:
        options = {"num_thread": 1, "num_predict": 48}
        body = {"model": "tuned", "messages": messages, "tools": TOOLS, "stream": False, "options": options}
        reply = post(f"{ollama.url}/api/chat", body)
        return reply["message"], reply["prompt_eval_count"]

    with (ollama := Ollama(folder)).serving():
        ollama.create("tuned", folder / "quantized/Modelfile")
        return check("Ollama", ask, tokenizer)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep", type=Path, help="a folder for the model, which is used again if it is there")
    with tempfile.TemporaryDirectory() as scratch:
        folder = parser.parse_args().keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        if not (folder / "quantized/model.gguf").exists():
            build(folder)
        tokenizer = open_model(str(folder / "quantized")).tokenizer
        passed = [check_llama_server(folder, tokenizer), check_ollama(folder, tokenizer)]
    raise SystemExit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
