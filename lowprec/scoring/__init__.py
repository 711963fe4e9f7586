"""How often a model's answers are right."""

from lowprec.scoring.metrics import Metric, load_metrics
from lowprec.scoring.scorer import Scorer, ScoringConfig
from lowprec.scoring.scores import Scores, shown

__all__ = ["Metric", "Scorer", "Scores", "ScoringConfig", "load_metrics", "shown"]
