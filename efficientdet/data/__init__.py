"""From files on disk to batches: layouts and readers, one packed index, transforms."""
