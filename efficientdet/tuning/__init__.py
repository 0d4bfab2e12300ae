"""Hyperparameter search. Each trial is an ordinary training run, and Ray Tune schedules the trials."""
