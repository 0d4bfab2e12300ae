"""Resident memory over 2,000 steps of a small model, with strong augmentation and a validation every 200.

python utils/benchmark_memory.py
"""

import tempfile
from pathlib import Path

import psutil

import efficientdet
from efficientdet.common.system import tune_malloc
from efficientdet.data.synthetic import generate_shapes


def print_memory(metrics: dict) -> None:
    print(f"step {metrics['step']}: {psutil.Process().memory_info().rss / 2**20:.0f} MB", flush=True)


def main() -> None:
    tune_malloc()
    with tempfile.TemporaryDirectory() as scratch:
        settings = {
            "data": generate_shapes(Path(scratch) / "shapes", 200, 16, (96, 80)), "output": Path(scratch) / "run",
            "backbone": "test_efficientnet", "pretrained": "none", "image_size": 64, "batch_size": 2,
            "num_epochs": 20, "val_interval": 2, "augment": "strong",
        }  # fmt: skip
        efficientdet.train(**settings, callbacks=[print_memory])


if __name__ == "__main__":
    main()
