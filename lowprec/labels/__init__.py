"""Answers that are labels: a classifier's head, its calibration, and what it says of a text."""
