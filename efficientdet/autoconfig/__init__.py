"""Choosing the settings that depend on the dataset: `planner` turns its `fingerprint` into a plan. No torch is used."""
