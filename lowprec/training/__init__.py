"""The training loop, and what a recipe needs before and after it."""

from lowprec.trainable.predictions import Predictions
from lowprec.training.datasets import FinetuneConfig, load_training_data
from lowprec.training.objectives.base import Objective, Selection, Setup
from lowprec.training.results import save_results
from lowprec.training.run import Run
from lowprec.training.stages import train
from lowprec.training.summary import print_summary

__all__ = [
    "FinetuneConfig",
    "Objective",
    "Predictions",
    "Run",
    "Selection",
    "Setup",
    "load_training_data",
    "print_summary",
    "save_results",
    "train",
]
