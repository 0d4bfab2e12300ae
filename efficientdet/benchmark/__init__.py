"""The `benchmark` command: the throughput of training, and the latency of a trained model."""
