"""Data-parallel training with DDP, one process per device."""

from efficientdet.training.parallel.data_parallel import CustomDataParallel as CustomDataParallel
