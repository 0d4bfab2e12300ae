"""Resident memory over 2,000 steps of a small model, with strong augmentation and a validation every 200.

python utils/benchmark_memory.py
"""

import tempfile
from pathlib import Path

import psutil

from efficientdet.allocator import keep_freed_memory
from efficientdet.data.shapes import draw_shapes
from efficientdet.training.api import carry_out
from efficientdet.training.plan import Order


def main() -> None:
    keep_freed_memory()
    with tempfile.TemporaryDirectory() as scratch:
        settings = {
            "data": draw_shapes(Path(scratch) / "shapes", 200, 16, (96, 80)), "output": Path(scratch) / "run",
            "backbone": "test_efficientnet", "pretrained": "none", "image_size": 64, "batch_size": 2,
            "num_epochs": 20, "val_interval": 2, "augment": "strong",
        }  # fmt: skip
        carry_out(
            Order.of(None, settings),
            lambda line: print(f"step {line['step']}: {psutil.Process().memory_info().rss / 2**20:.0f} MB", flush=True),
        )


if __name__ == "__main__":
    main()
