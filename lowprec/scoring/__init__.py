"""How often a model's answers are right: metrics, scores and the report."""
