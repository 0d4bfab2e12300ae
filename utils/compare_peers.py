"""Our speed and memory beside effdet's, on the CPU. Run it on an otherwise idle machine.

    python utils/compare_peers.py [--rounds 3] [--only "ours" "effdet, tuned"]

Training is a whole step of D0 at 512 pixels, batch 8, 3 classes, on a synthetic batch. Inference is one 640x480
picture, from its pixels to its boxes, with 90 classes. Each measurement has a process of its own, the sides take turns,
and the table gives medians. "Tuned" is effdet with channels-last and an allocator that keeps freed memory.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import efficientdet
from efficientdet.common.console import format_table
from efficientdet.common.device import CPU, peak_memory_mb

TUNED_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**34)}
OUR_STEP = [
    "-m",
    "efficientdet",
    "benchmark",
    "-c",
    "0",
    "--batch_size",
    "8",
    "--device",
    "cpu",
    "--only",
    "step",
    "--json",
]
SIDES = {  # the command, its variables, and the row that it is compared with
    "effdet, stock": ([__file__, "--measure", "their_step"], {}, "effdet, tuned"),
    "effdet, tuned": ([__file__, "--measure", "their_step"], TUNED_ALLOCATOR, "effdet, tuned"),
    "ours": (OUR_STEP, {}, "effdet, tuned"),
    "ours, fp32": ([*OUR_STEP, "--precision", "fp32"], {}, "effdet, tuned"),
    "ours, low memory": ([*OUR_STEP, "--low_memory"], {}, "effdet, tuned"),
    "ours, no compiler": (OUR_STEP, {"EFFICIENTDET_KERNELS": "0"}, "effdet, tuned"),
    "ours, 90 classes and 100 boxes": ([*OUR_STEP, "--classes", "90", "--boxes", "100"], {}, "ours"),
    "inference: effdet, tuned": (
        [__file__, "--measure", "their_inference"],
        TUNED_ALLOCATOR,
        "inference: effdet, tuned",
    ),
    "inference: ours": ([__file__, "--measure", "our_inference"], TUNED_ALLOCATOR, "inference: effdet, tuned"),
}
PICTURE = np.random.default_rng(0).integers(0, 256, (480, 640, 3), np.uint8)


def rate(work: Callable[[], object], images: int, repeats: int) -> dict[str, float]:
    marks = [time.perf_counter()]
    for _ in range(2 + repeats):
        work()
        marks.append(time.perf_counter())
    return {"images_per_second": images / float(np.median(np.diff(marks)[2:])), "peak_memory_mb": peak_memory_mb(CPU)}


def their_model(task: str, classes: int) -> tuple[torch.nn.Module, torch.memory_format]:
    import effdet

    layout = torch.channels_last if "MALLOC_MMAP_MAX_" in os.environ else torch.contiguous_format
    model = effdet.create_model("tf_efficientdet_d0", task, classes, pretrained_backbone=False, bench_labeler=True)
    return model.to(memory_format=layout), layout


def their_step() -> dict[str, float]:
    model, layout = their_model("train", 3)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    images = torch.randn(8, 3, 512, 512).to(memory_format=layout)
    boxes = torch.tensor([[40.0, 60, 130, 150], [300, 200, 390, 290]]).expand(8, -1, -1)

    def step() -> None:
        model(images, {"bbox": boxes, "cls": torch.ones(8, 2)})["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()

    return rate(step, 8, 6)


@torch.inference_mode()
def their_inference() -> dict[str, float]:
    from effdet.data import transforms_coco_eval

    (model, layout), transform = their_model("predict", 90), transforms_coco_eval(512, use_prefetcher=True)
    model.eval()

    def detect() -> None:
        pixels, notes = transform(Image.fromarray(PICTURE), {})
        images = torch.from_numpy(pixels.copy())[None].to(torch.float32, memory_format=layout).sub_(114).div_(58)
        model(images, {"img_scale": torch.tensor([notes["img_scale"]]), "img_size": torch.tensor([[640.0, 480.0]])})

    return rate(detect, 1, 30)


def our_inference() -> dict[str, float]:
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch) / "d0.pth"
        efficientdet.save(efficientdet.create_model([f"class {n}" for n in range(90)], pretrained="none"), file)
        detector = efficientdet.load(file, device="cpu")
    return rate(
        lambda: detector.predict(PICTURE, threshold=0), 1, 30
    )  # effdet has no threshold to spare it work either


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=SIDES, default=list(SIDES))
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.measure:
        print(json.dumps({f.__name__: f for f in (their_step, their_inference, our_inference)}[args.measure]()))
        return
    runs: dict[str, list[dict[str, float]]] = {name: [] for name in args.only}
    for name in args.only * args.rounds:
        words, variables, _ = SIDES[name]
        done = subprocess.run([sys.executable, *words], env=os.environ | variables, capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stderr)
        runs[name].append(json.loads(done.stdout))
        print(f"{name}: {runs[name][-1]['images_per_second']:.2f} images/s", file=sys.stderr)
    speed, memory = (
        {name: statistics.median(run[key] for run in each) for name, each in runs.items()}
        for key in ("images_per_second", "peak_memory_mb")
    )
    rows = [("", "images/s", "peak MB", "ratio", "to")]
    for name in runs:
        peer = SIDES[name][2]
        ratio = f"{speed[name] / speed[peer]:.2f}" if peer in speed else "-"
        rows.append((name, f"{speed[name]:.2f}", f"{memory[name]:.0f}", ratio, peer))
    print(format_table(rows))


if __name__ == "__main__":
    main()
