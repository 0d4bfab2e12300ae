"""Print resident memory over 2,000 steps of a small model, with strong augmentation and validation every 200 steps.

python utils/benchmark_memory.py
"""

import tempfile
from pathlib import Path

import psutil

import efficientdet
from efficientdet.common.system import tune_memory
from efficientdet.data.synthetic import generate_shapes


def print_memory(metrics: dict) -> None:
    print(f"step {metrics['step']}: {psutil.Process().memory_info().rss / 2**20:.0f} MB", flush=True)


def main() -> None:
    tune_memory()
    with tempfile.TemporaryDirectory() as scratch:
        efficientdet.train(
            data=generate_shapes(Path(scratch) / "shapes", train=200, val=16, size=(96, 80)),
            output=Path(scratch) / "run",
            backbone="test_efficientnet",
            pretrained="none",
            image_size=64,
            batch_size=2,
            num_epochs=20,
            val_interval=2,
            augment="strong",
            callbacks=[print_memory],
        )


if __name__ == "__main__":
    main()
