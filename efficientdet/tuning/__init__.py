"""The hyperparameter search: many ordinary runs, scheduled by Ray Tune."""
