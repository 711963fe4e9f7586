"""python -m tests.sweep [--again] [TYPE ...]: check every model type, and rewrite the table in docs/models.md.

Results are kept in .cache/sweep.json, so a sweep goes on where it stopped. Named types, and with --again all that
have not passed, are checked anew.
"""

import argparse
import contextlib
import gc
import io
import json
import multiprocessing
import tempfile
import traceback
import warnings
from pathlib import Path

import torch
import transformers

import lowprec
from lowprec.models import open_model
from lowprec.models.quiet import quiet
from tests.sweep import table, tiny
from tests.sweep.checks import CHECKS, Case

_RESULTS = Path(__file__).parents[2] / ".cache" / "sweep.json"
_SECONDS = 180  # for one type


def _attempt(step) -> str | None:
    try:
        step()
    except lowprec.ConfigError as refusal:
        return f"refused: {refusal}"
    except Exception as failure:
        frame = traceback.extract_tb(failure.__traceback__)[-1]
        cause = " ".join(str(failure).split())[:200]
        return f"failed: {type(failure).__name__}: {cause} ({Path(frame.filename).name}:{frame.lineno})"
    return None


def _open_config_alone(kind: str, folder: Path) -> None:
    """A type that is refused for what it is needs no tiny model."""
    transformers.CONFIG_MAPPING[kind]().save_pretrained(folder)
    (folder / "model.safetensors").touch()
    open_model(folder)


def check(kind: str, root: Path) -> dict[str, str]:
    """What did not pass, by step; nothing if all did."""
    cases = []
    if problem := _attempt(lambda: cases.append(Case(kind, root))):
        refusal = _attempt(lambda: _open_config_alone(kind, root / "config")) or ""
        return {"open": refusal} if "causal language model" in refusal else {"build": problem}
    for step in ("open", "measure_stock"):
        if problem := _attempt(getattr(cases[0], step)):
            return {step: problem}
    return {step: problem for step in CHECKS if (problem := _attempt(getattr(cases[0], step)))}


def _result_of(kind: str) -> dict:
    said = io.StringIO()
    with tempfile.TemporaryDirectory() as root, contextlib.redirect_stdout(said), contextlib.redirect_stderr(said):
        problems = {step: text.replace(root, "") for step, text in check(kind, Path(root)).items()}
    return {"problems": problems, "packs": "cannot keep examples apart" not in said.getvalue()}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*")
    parser.add_argument("--again", action="store_true")
    args = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    quiet()
    _result_of("mixtral")  # so that what it imports and caches is there before each fork
    gc.freeze()
    kept = json.loads(_RESULTS.read_text()) if _RESULTS.exists() else {}
    results, kinds = kept.setdefault(transformers.__version__, {}), tiny.model_types()
    for kind in args.types or kinds:
        if kind in results and not args.types and not (args.again and table.verdict(results[kind]) in table.OPEN):
            continue
        with multiprocessing.get_context("fork").Pool(1) as child:  # a crash or a hang costs one type
            try:
                results[kind] = child.apply_async(_result_of, (kind,)).get(_SECONDS)
            except multiprocessing.TimeoutError:
                results[kind] = {"problems": {"full": "failed: it hung or was killed"}}
        print(kind, table.verdict(results[kind]), results[kind]["problems"] or "", flush=True)
        _RESULTS.parent.mkdir(exist_ok=True)
        _RESULTS.write_text(json.dumps(kept, indent=1))
    if results.keys() >= kinds.keys():
        table.write(results)
    return int(any(table.verdict(result) == table.FAILS for result in results.values()))


if __name__ == "__main__":
    raise SystemExit(main())
