"""Compare the time per epoch and the mAP of a square input and of `--image_size auto`, on 16:9 images.

    python utils/benchmark_auto_size.py datasets/bccd [--model lite0] [--num_epochs 12]

The middle of each image is cropped to 16:9. The backbone starts from ImageNet weights.
"""

import argparse
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from sample_writer import write_dataset

import efficientdet
from efficientdet.common.console import format_table, log
from efficientdet.common.system import tune_memory
from efficientdet.config.sizes import SIZES
from efficientdet.data.transforms import Sample


def crop_wide(sample: Sample) -> Sample:
    """Return the middle rows of `sample`, with the boxes of which at least half is visible."""
    width, full_height = sample.size
    height = min(round(width * 9 / 16), full_height)
    top = (full_height - height) // 2
    boxes = (sample.boxes - (0, top, 0, top)).clip(0, (width, height) * 2)
    keep = boxes[:, 3] - boxes[:, 1] >= (sample.boxes[:, 3] - sample.boxes[:, 1]) / 2
    return replace(sample, image=sample.image[top : top + height], boxes=boxes[keep], labels=sample.labels[keep])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="lite0")
    parser.add_argument("--pretrained", default="imagenet")
    parser.add_argument("--num_epochs", type=int, default=12)
    settings = vars(parser.parse_args())
    tune_memory()
    log.setLevel("WARNING")
    rows = [("", "seconds per epoch", "CPU seconds in all", "mAP50-95")]
    with tempfile.TemporaryDirectory() as scratch:
        settings["data"] = write_dataset(Path(scratch, "wide"), settings["data"], lambda split: map(crop_wide, split))
        for size in (SIZES[settings["model"]].image_size, "auto"):
            start = time.process_time()
            run = efficientdet.train(image_size=size, val_interval=1000, num_workers=0, saved_path=scratch, **settings)
            last = run.metrics[-1]
            seconds = last["seconds"] / last["epoch"], time.process_time() - start
            rows.append(
                (size if size == "auto" else "square", *(f"{each:.1f}" for each in seconds), f"{last['AP']:.3f}")
            )
    print(format_table(rows))


if __name__ == "__main__":
    main()
