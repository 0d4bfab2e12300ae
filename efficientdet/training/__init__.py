"""The training run: its assembly, its loop, its processes and its files."""
