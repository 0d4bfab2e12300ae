"""Typed settings. Flags, YAML keys and the reference page all come from them. Nothing here imports torch."""
