"""From files on disk to batches: annotation formats, the dataset index, image decoding, transforms and loading."""
