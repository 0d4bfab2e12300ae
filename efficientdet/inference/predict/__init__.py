"""The `predict` command: finding its sources, reading video, and writing its files."""
