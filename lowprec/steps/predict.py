"""The steps of `predict`. The table is streamed three times: to check it, to answer it, and to write it back."""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

import torch
from tqdm import tqdm

from lowprec.config.common import RecipeConfig, command_line
from lowprec.config.output import JOURNAL, Output, check_output
from lowprec.config.schema import setting
from lowprec.decoding.generation import Generation
from lowprec.decoding.model import load_source
from lowprec.errors import ConfigError
from lowprec.models.source import Source
from lowprec.notices import notice, progress_if_slow, shows_bars
from lowprec.predicting.answers import Answerer, Columns
from lowprec.predicting.frames import CHUNK
from lowprec.predicting.journal import Journal, run_identity
from lowprec.predicting.questions import QuestionReader, TableConfig
from lowprec.readers.files import missing, read_records
from lowprec.readers.sources import list_files
from lowprec.readers.text import Records
from lowprec.storage import file_digest
from lowprec.training_info.answer_defaults import USUAL_NEW_TOKENS
from lowprec.training_info.info import TrainingInfo
from lowprec.writers.added import Added
from lowprec.writers.files import write_extended


@dataclass
class PredictConfig(Generation, RecipeConfig):
    """The keys of `predict`."""

    dataset: TableConfig = field(default_factory=TableConfig)
    target_precision: float | None = setting(
        None, "How often the rows that need no review should be right; by default as in training", common=True
    )
    system: str | None = setting(None, "A system prompt", verbatim=True)
    batch_size: int = setting(16, "Answers that a causal LM writes at once")
    as_trained: bool = setting(True, "Ask a fine-tune as it was trained")
    resume_from_checkpoint: bool = setting(False, "Continue the interrupted run in output_dir")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.sampling(self.seed)
        if self.batch_size < 1:
            raise ConfigError(f"batch_size must be at least 1, not {self.batch_size}.")
        if self.target_precision is not None and not 0 < self.target_precision <= 1:
            raise ConfigError(f"target_precision must be above 0 and at most 1, not {self.target_precision}.")
        if self.resume_from_checkpoint and self.output_dir is None:
            raise ConfigError("resume_from_checkpoint needs the output_dir of the run to continue.")


def _one_file(source: str) -> Path:
    files = list_files(source).files
    if not files:
        raise missing(source)
    if len(files) > 1:
        raise ConfigError(f"predict writes one file back, and {source} names {len(files):,}. Give one at a time.")
    return files[0]


class Predictor:
    """Writes a table back with a model's answer to each row. `Predictor.Config` has the keys."""

    Config: TypeAlias = PredictConfig

    def __init__(self, cfg: PredictConfig, source: Source, device: torch.device, dtype: torch.dtype) -> None:
        check_output(cfg, cfg.resume_from_checkpoint)
        self.cfg, self.source, self.device, self.dtype = cfg, source, device, dtype
        self._path = _one_file(cfg.dataset.source)
        self._reader = QuestionReader(cfg.dataset, source.training_info if cfg.as_trained else TrainingInfo())
        self._names: dict[str, None] = {}
        self._rows = self._blank = self._longest = 0
        for where, record in progress_if_slow(self._records(), "Checking", None, " rows"):
            prompt = self._reader.of(record, where).prompt
            self._names |= dict.fromkeys(record)
            self._rows += 1
            self._longest = max(self._longest, len(str(prompt)))
            if not prompt:
                self._blank += 1
        if self._blank == self._rows:
            raise ConfigError(f"{self._path} has no row with a text. Name its column with dataset.column_map.input.")

    def _records(self) -> Records:
        return read_records(self._path, self._reader.expected, self.cfg.dataset.name)

    def facts(self) -> dict[str, Any]:
        """What `tune validate` prints."""
        longest = self._longest + (self.cfg.max_new_tokens or USUAL_NEW_TOKENS)  # a token has at least a character
        tokens = min(longest, self.source.context_length or longest) * min(self.cfg.batch_size, self._rows)
        return {"rows": self._rows, "peak_memory_bytes": self.source.whole.inference_bytes(self.dtype, tokens)}

    def load_model(self) -> None:
        cfg = self.cfg
        model = load_source(self.source, self.device, self.dtype, cfg.as_trained)
        keys = cfg.given() | {"seed": cfg.seed} | ({} if cfg.system is None else {"system": cfg.system})
        self._answerer = Answerer(model, keys, cfg.batch_size, cfg.target_precision)

    def answer(self, output: Output) -> None:
        """Answer each row that an earlier, interrupted run has not."""
        identity = run_identity(self.cfg, [self.source], file_digest(self._path))
        self._journal = journal = Journal(output.path / JOURNAL, identity)
        if journal.count:
            notice(f"Going on after row {journal.count:,} of {self._rows:,}.")
        records = itertools.islice(self._records(), journal.count, None)
        with self._progress() as bar, self._resumable(output):
            while chunk := list(itertools.islice(records, CHUNK)):
                places = [where for where, _ in chunk]
                answers = self._answerer.answer([self._reader.of(record, where) for where, record in chunk], places)
                # The place is stored without the file's path, which may change.
                journal.append(
                    [[where.removeprefix(str(self._path)), cells] for where, cells in zip(places, answers, strict=True)]
                )
                bar.update(len(chunk))

    def _progress(self) -> tqdm:
        interval = 0.2 if shows_bars() else 10
        return tqdm(
            None, "Predicting", self._rows, False, initial=self._journal.count, unit=" rows", mininterval=interval
        )

    @contextlib.contextmanager
    def _resumable(self, output: Output) -> Iterator[None]:
        try:
            yield
        except KeyboardInterrupt:
            again = ["--config", output.path, f"output_dir={output.path}", "resume_from_checkpoint=true"]
            notice(f"{self._journal.count:,} rows are answered. To go on: {command_line('predict', *again)}")
            raise

    def save(self, output: Output) -> dict[str, Any]:
        """Write the table with its new columns, and give the report."""
        journal = self._journal
        columns = Columns(self._answerer.gives_labels, (cells for _, cells in journal), self._names)
        added = Added(columns.types, lambda: ((f"{self._path}{place}", columns.of(cells)) for place, cells in journal))
        if renamed := [name for name in self._names if added.kept_name(name) != name]:
            notice(f"The table's own {', '.join(renamed)} now begin with input_, to make way for the new columns.")
        path = write_extended(
            output.path / "predictions", self._path, self._reader.expected, self.cfg.dataset.name, added
        )
        flagged = sum(cells["needs_review"] for _, cells in journal)
        unanswered = sum("prediction" not in cells for _, cells in journal)
        report = {"file": str(path), "rows": self._rows, "needs_review": flagged, "unanswered": unanswered}
        output.write_report(report)
        journal.path.unlink()
        return report

    def print_summary(self, report: dict[str, Any]) -> None:
        print(report["file"])
        without = f", among them {report['unanswered']:,} with no prediction" if report["unanswered"] else ""
        notice(f"{report['needs_review']:,} of {report['rows']:,} rows need review{without}.")
        notice("Correct a wrong prediction in place, or put x under confirmed for a right one. Then train on the file.")
