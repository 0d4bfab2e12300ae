"""Converting other projects' checkpoints (effdet, YAED) to our tensor names."""
