"""Data-parallel training with DDP, one process per device."""
