"""Saving and loading checkpoints, converting those of other projects, and downloading pretrained weights."""
