"""Checkpoints: ours, other projects', and the published ones."""
