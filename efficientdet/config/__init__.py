"""Typed settings, which define the flags, the YAML keys and docs/settings.md. This package does not import torch."""
