"""Choosing the settings that depend on the dataset."""
