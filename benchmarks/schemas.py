"""What a schema costs an extractor: its score when free, under the schema, and through OpenAI's `.parse`.

python -m benchmarks.schemas DIR      DIR holds train.jsonl and test.jsonl of Restaurants-8k

SmolLM2-135M-Instruct learns the first 300 training rows with the `task` config. Each row's keys are shuffled, and the
schemas list them in another order than the model learns. `.parse` also makes every key required and nullable.
"""

import argparse
import json
import random
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pydantic

import lowprec
from benchmarks.servers import lowprec_server

TRAINED_ROWS = 300


def read_rows(path: Path, count: int) -> list[dict]:
    shuffler, rows = random.Random(0), []
    for line in path.read_text(encoding="utf-8").splitlines()[:count]:
        row = json.loads(line)
        slots = dict(shuffler.sample(list(row["slots"].items()), len(row["slots"])))
        rows.append(
            {"input": f"Asked for: {', '.join(row['asked']) or 'nothing'}\n{row['text']}", "output": json.dumps(slots)}
        )
    return rows


def parsed(text: str) -> object:
    try:
        return json.loads(text)
    except ValueError:
        return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rows", type=int, default=500, help="of the test file")
    parser.add_argument("--fields", action="store_true", help="only field F1, beside exact match")
    options = parser.parse_args()
    trained, tested = (
        read_rows(options.folder / "train.jsonl", TRAINED_ROWS),
        read_rows(options.folder / "test.jsonl", options.rows),
    )
    names = sorted({name for row in trained for name in json.loads(row["output"])}, reverse=True)
    schema = {"type": "object", "properties": {name: {"type": "string"} for name in names}}
    booking = pydantic.create_model("Booking", **dict.fromkeys(names, (str | None, None)))
    prompts = [row["input"] for row in tested]

    with tempfile.TemporaryDirectory() as scratch:
        (data := Path(scratch, "train.jsonl")).write_text("".join(json.dumps(row) + "\n" for row in trained))
        lowprec.run("finetune", "task", {"dataset.source": data, "metric": "json", "output_dir": f"{scratch}/run"})
        if options.fields:
            settings = {"dataset.source": tested, "metric": ["json", "field_f1"], "output_dir": f"{scratch}/test"}
            print(lowprec.run("evaluate", None, settings | {"model": f"{scratch}/run"})["scores"])
            return
        model = lowprec.load(f"{scratch}/run")
        answers = {
            "Free": list(map(parsed, model.batch(prompts))),
            "Under the schema": list(map(parsed, model.batch(prompts, json_schema=schema))),
        }
        with lowprec_server(f"{scratch}/run") as (url, _), ThreadPoolExecutor(16) as pool:
            client = openai.OpenAI(base_url=url, api_key="none", http_client=openai.DefaultHttpxClient(trust_env=False))

            def parse(prompt: str) -> dict:
                messages = [{"role": "user", "content": prompt}]
                reply = client.chat.completions.parse(model="any", messages=messages, response_format=booking)
                return reply.choices[0].message.parsed.model_dump(exclude_none=True)

            answers["Through .parse"] = list(pool.map(parse, prompts))
    for way, given in answers.items():
        right = sum(answer == json.loads(row["output"]) for answer, row in zip(given, tested, strict=True))
        print(f"{way}: {right / len(tested):.1%} of {len(tested)}")


if __name__ == "__main__":
    main()
