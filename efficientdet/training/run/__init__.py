"""The run folder: creating it, saving to it and resuming from it."""
