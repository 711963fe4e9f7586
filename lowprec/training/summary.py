"""The last lines of a fine-tune."""

from typing import Any

from lowprec.config.common import command_line
from lowprec.config.output import Output
from lowprec.export.files import announce_file
from lowprec.notices import is_main_process, notice
from lowprec.scoring.scores import format_score
from lowprec.scoring.suspects import SUSPECTS_FILE
from lowprec.training.loop import History
from lowprec.training.run import Run


def print_summary(run: Run, history: History, report: dict[str, Any], output: Output) -> None:
    """Print a run's result, and the command to run next."""
    if not is_main_process():
        return
    cfg = run.cfg
    pace = f" at {report['tokens_per_second']:,.0f} tokens/s" if report["tokens"] else " that changed no weight"
    held_out = f", validation loss {report['val_loss']:.4f}" if "val_loss" in report else ""
    print(f"{output.path}: {report['steps']:,} steps{pace}{held_out}")
    print(f"Fine-tuned from {cfg.model}")
    if history.scores:
        title = f"Cross-validated in {history.scores.folds} folds" if history.scores.folds else "Held out"
        print(f"{title}: {history.scores}")
        if confidence := history.scores.describe_confidence():
            print(confidence)
        if history.scores.folds:
            print("The result has learned every row, and is usually better than the folds' models, which had fewer.")
    if history.suspects:
        print(
            f"{len(history.suspects):,} row(s) may be mislabelled, the likeliest first: {output.path / SUSPECTS_FILE}"
        )
    for name, score in report.get("initial_scores", {}).items():
        print(f"Before training: {name} {format_score(score)}")
    if "corrections_score" in report:
        print(f"On the corrected rows: {format_score(report['corrections_score'])}")
    notice(f"Curves and answers: {output.path / 'report.html'}")
    if cfg.qat:
        announce_file(output.path, run.source)
    trust = ["trust_remote_code=true"] if cfg.trust_remote_code else []
    notice(f"Next: {command_line('generate' if cfg.qat else 'quantize', f'model={output.path}', *trust)}")
    if cfg.keep_best and report.get("best_step") == 0:
        print(f"Training did not help on the held-out rows, so the result is the same as {cfg.model}.")
    elif not report["tokens"]:
        print(f"Training changed no weight, so the result is the same as {cfg.model}.")
