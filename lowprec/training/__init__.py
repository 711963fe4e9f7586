"""The training loop, and what a recipe needs before and after it."""

from lowprec.models.predictions import Predictions
from lowprec.training.datasets import FinetuneConfig, load_training_data
from lowprec.training.evaluation import evaluate
from lowprec.training.identity import first_day, split_examples
from lowprec.training.loop import train
from lowprec.training.objectives.base import Objective, Selection, Setup
from lowprec.training.page import write_scores
from lowprec.training.results import save_results
from lowprec.training.run import Run
from lowprec.training.settings import TrainingConfig

__all__ = [
    "FinetuneConfig",
    "Objective",
    "Predictions",
    "Run",
    "Selection",
    "Setup",
    "TrainingConfig",
    "evaluate",
    "first_day",
    "load_training_data",
    "save_results",
    "split_examples",
    "train",
    "write_scores",
]
