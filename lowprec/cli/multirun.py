"""`tune run --multirun`: a run for each combination of the values in key=a,b,c."""

import itertools
import math
import re

from lowprec.cli.compare import compare_runs
from lowprec.cli.runner import prepare
from lowprec.config.interpolation import escape
from lowprec.config.output import fresh_folder
from lowprec.errors import ConfigError, RunError
from lowprec.notices import notice
from lowprec.paths import user_path

MAX_RUNS = 256
# A value runs up to the next comma that is outside quotes and brackets.
_VALUE = re.compile(r"""(?:^|,)("[^"]*"(?=,|$)|'[^']*'(?=,|$)|(?:\[[^\]]*\]|\{[^}]*\}|\([^)]*\)|[^,])*)""")


def _choices(override: str) -> list[str]:
    key, equals, text = override.partition("=")
    if not equals:
        return [override]
    values = [re.sub(r"""^(["'])(.*)\1$""", r"\2", value, flags=re.DOTALL) for value in _VALUE.findall(text)]
    return [f"{key}={value}" for value in values]


def multirun(recipe: str, config: str | None, overrides: list[str]) -> None:
    """Every run is checked before the first one starts. Each gets a numbered folder within `output_dir`."""
    choices = [_choices(override) for override in overrides]
    if (count := math.prod(map(len, choices))) > MAX_RUNS:
        raise ConfigError(f"--multirun would make {count:,} runs, and the limit is {MAX_RUNS}.")
    combinations = list(itertools.product(*choices))
    jobs = [prepare(recipe, config, combination) for combination in combinations]
    if jobs[0].name == "serve" or not hasattr(jobs[0].cfg, "output_dir"):
        raise ConfigError(f"{recipe} writes no results, so --multirun has nothing to compare.")
    for number, job in enumerate(jobs):
        if job.cfg.output_dir is not None:
            job.cfg.output_dir = str(user_path(job.cfg.output_dir) / str(number))
        job.check()
    parent = fresh_folder("multirun") if any(job.cfg.output_dir is None for job in jobs) else None
    finished, failed = [], []
    for number, (job, combination) in enumerate(zip(jobs, combinations, strict=True)):
        folder = job.cfg.output_dir or f"{parent}/{number}"
        varied = [word for word, among in zip(combination, choices, strict=True) if len(among) > 1]
        notice(f"Run {number + 1} of {count}: {' '.join(varied)}")
        try:
            prepare(recipe, config, [*combination, f"output_dir={escape(folder)}"]).run()
            finished.append(folder)
        except RunError as error:  # such as a rate that diverges, which should not cost the other runs
            notice(f"{folder} failed: {error}")
            failed.append(folder)
    if finished:
        compare_runs(finished, most_rows=0)
    if failed:
        raise RunError(f"{len(failed)} of {count} runs failed: {', '.join(failed)}.")
