"""Training, and then whatever a result of its kind needs before it is saved."""

from collections.abc import Callable

from lowprec.config.output import Output
from lowprec.precision.device import computing_on
from lowprec.trainable.base import Trainable
from lowprec.training.causal_labels import conclude_causal_lm
from lowprec.training.folds import conclude_classifier
from lowprec.training.loop import History, offering_resume, train_steps
from lowprec.training.objectives.base import Objective
from lowprec.training.run import Run

# By the form of the data.
_CONCLUSIONS: dict[str, Callable[[Trainable, Run, History], History]] = {
    "labels": conclude_classifier,
    "examples": conclude_causal_lm,
}


def train(model: Trainable, run: Run, output: Output | None, objective: Objective | None = None) -> History:
    """Train to the last step, from the run's checkpoint if it has one. A model of labels is then calibrated.

    `objective` replaces the one that the config chose. Ctrl-C or SIGTERM finishes the step, saves, and raises
    KeyboardInterrupt. With no `output`, nothing is written and Ctrl-C stops at once.
    """
    with computing_on(run.device), run.world.connected(run.device):
        history = train_steps(model, run, output, objective)
        if conclude := _CONCLUSIONS.get(run.objective.reads):
            with offering_resume(output, run):
                return conclude(model, run, history)
        return history
