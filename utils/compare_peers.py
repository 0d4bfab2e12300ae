"""Compare our speed and memory with effdet's on the CPU. Run it on an otherwise idle machine.

    python utils/compare_peers.py [--avx2] [--rounds 3] [--only training inference "ours, no kernels"]

Training is a whole step of D0 at 512 pixels, with batch size 8 and 3 classes, on a synthetic batch. Inference is one
640x480 image with 90 classes, from pixels to boxes. Each measurement runs in its own process, the cases alternate, and
the table shows medians. "Tuned" is effdet with channels-last and an allocator that keeps freed memory.

effdet always runs in fp32. "ours" trains in bf16 if the CPU has AVX-512 bf16, so "ours, fp32" is the case with equal
precision.

--avx2 restricts both sides to AVX2 and fp32, so that a machine with AVX-512 can measure both instruction sets. With
--only, "training" and "inference" each select just our default case and tuned effdet.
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
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

import efficientdet
from efficientdet import kernels
from efficientdet.common.console import format_table
from efficientdet.common.device import CPU, fastest_precision, peak_memory_mb
from efficientdet.kernels.build import load_library

TUNED_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**34)}
AVX2_ONLY = {  # for torch's own operations, oneDNN, MKL and our kernels
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "CXX": f"{os.environ.get('CXX') or 'g++'} -mno-avx512f",
}
OUR_STEP = "-m efficientdet benchmark -c 0 --batch_size 8 --device cpu --only step --json"
IMAGE = np.random.default_rng(0).integers(0, 256, (480, 640, 3), np.uint8)
WARMUP_CALLS = 2


class Case(NamedTuple):
    """One row of the result."""

    arguments: list[str]  # for the Python interpreter
    environment: dict[str, str]
    baseline: str = "effdet, tuned"  # the case that it is compared with


CASES = {
    "effdet, stock": Case([__file__, "--measure", "effdet_step"], {}),
    "effdet, tuned": Case([__file__, "--measure", "effdet_step"], TUNED_ALLOCATOR),
    "ours": Case(OUR_STEP.split(), {}),
    "ours, fp32": Case([*OUR_STEP.split(), "--precision", "fp32"], {}),
    "ours, low memory": Case([*OUR_STEP.split(), "--low_memory"], {}),
    "ours, no kernels": Case(OUR_STEP.split(), {"EFFICIENTDET_KERNELS": "0"}),
    "ours, 90 classes and 100 boxes": Case([*OUR_STEP.split(), "--classes", "90", "--boxes", "100"], {}, "ours"),
    "inference: effdet, tuned": Case(
        [__file__, "--measure", "effdet_inference"], TUNED_ALLOCATOR, "inference: effdet, tuned"
    ),
    "inference: ours": Case([__file__, "--measure", "our_inference"], TUNED_ALLOCATOR, "inference: effdet, tuned"),
}
GROUPS = {"training": ["effdet, tuned", "ours"], "inference": ["inference: effdet, tuned", "inference: ours"]}


def measure(function: Callable[[], object], batch_size: int, repeats: int) -> dict[str, float]:
    """Return the median throughput and the peak memory of `function`, which processes `batch_size` images."""
    timestamps = [time.perf_counter()]
    for _ in range(WARMUP_CALLS + repeats):
        function()
        timestamps.append(time.perf_counter())
    seconds = float(np.median(np.diff(timestamps)[WARMUP_CALLS:]))
    return {"images_per_second": batch_size / seconds, "peak_memory_mb": peak_memory_mb(CPU)}


def effdet_model(task: str, num_classes: int) -> tuple[torch.nn.Module, torch.memory_format]:
    """Return effdet's D0 for `task` ("train" or "predict"), and the memory format of its input."""
    import effdet

    layout = torch.channels_last if "MALLOC_MMAP_MAX_" in os.environ else torch.contiguous_format
    model = effdet.create_model("tf_efficientdet_d0", task, num_classes, pretrained_backbone=False, bench_labeler=True)
    return model.to(memory_format=layout), layout


def effdet_step() -> dict[str, float]:
    model, layout = effdet_model("train", 3)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    images = torch.randn(8, 3, 512, 512).to(memory_format=layout)
    boxes = torch.tensor([[40.0, 60, 130, 150], [300, 200, 390, 290]]).expand(8, -1, -1)

    def step() -> None:
        model(images, {"bbox": boxes, "cls": torch.ones(8, 2)})["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()

    return measure(step, batch_size=8, repeats=6)


@torch.inference_mode()
def effdet_inference() -> dict[str, float]:
    from effdet.data import transforms_coco_eval

    model, layout = effdet_model("predict", 90)
    transform = transforms_coco_eval(512, use_prefetcher=True)
    model.eval()

    def detect() -> None:
        pixels, info = transform(Image.fromarray(IMAGE), {})
        images = torch.from_numpy(pixels.copy())[None].to(torch.float32, memory_format=layout).sub_(114).div_(58)
        model(images, {"img_scale": torch.tensor([info["img_scale"]]), "img_size": torch.tensor([[640.0, 480.0]])})

    return measure(detect, batch_size=1, repeats=30)


def our_inference() -> dict[str, float]:
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch) / "d0.pth"
        efficientdet.save(efficientdet.create_model([f"class {n}" for n in range(90)], pretrained="none"), file)
        detector = efficientdet.load(file, device="cpu")
    # effdet applies no confidence threshold, so we use none either.
    return measure(lambda: detector.predict(IMAGE, threshold=0), batch_size=1, repeats=30)


def machine() -> dict[str, Any]:
    """Return what the other processes will run on. This also compiles the kernels before anything is timed."""
    return {
        "instruction_set": torch.backends.cpu.get_cpu_capability(),
        "kernels": f"{32 * load_library().vector_lanes()}-bit vectors" if kernels.available() else "off",
        "precision": fastest_precision(CPU, kernels.available()),
        "threads": torch.get_num_threads(),
    }


def run_python(arguments: list[str], environment: dict[str, str]) -> dict[str, Any]:
    """Run Python with `arguments` and the added `environment`, and return the JSON that it prints."""
    process = subprocess.run([sys.executable, *arguments], env=os.environ | environment, capture_output=True, text=True)
    if process.returncode:
        sys.exit(process.stderr)
    return json.loads(process.stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=[*GROUPS, *CASES], default=list(CASES))
    parser.add_argument("--avx2", action="store_true", help="use only AVX2 and fp32, on both sides")
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.measure:
        functions = effdet_step, effdet_inference, our_inference, machine
        print(json.dumps({f.__name__: f for f in functions}[args.measure]()))
        return
    if args.avx2:
        os.environ.update(AVX2_ONLY)
    info = run_python([__file__, "--measure", "machine"], {})
    # These variables do not hide the CPU's bf16 instructions from --precision auto.
    precision = "fp32" if args.avx2 else info["precision"]
    print(
        f"Instruction set: {info['instruction_set']}. Threads: {info['threads']}. Our kernels: {info['kernels']}. "
        f"Our default training precision: {precision}.",
        flush=True,
    )
    runs: dict[str, list[dict[str, float]]] = {name: [] for each in args.only for name in GROUPS.get(each, [each])}
    for name in list(runs) * args.rounds:
        case = CASES[name]
        flags = ["--precision", "fp32"] if args.avx2 and "benchmark" in case.arguments else []
        runs[name].append(run_python(case.arguments + flags, case.environment))
        print(f"{name}: {runs[name][-1]['images_per_second']:.2f} images/s", file=sys.stderr)
    speed = {name: statistics.median(run["images_per_second"] for run in runs[name]) for name in runs}
    rows = [("", "images/s", "peak MB", "speedup", "baseline")]
    for name in runs:
        baseline = CASES[name].baseline
        memory = statistics.median(run["peak_memory_mb"] for run in runs[name])
        speedup = f"{speed[name] / speed[baseline]:.2f}" if baseline in speed else "-"
        rows.append((name, f"{speed[name]:.2f}", f"{memory:.0f}", speedup, baseline))
    print(format_table(rows))


if __name__ == "__main__":
    main()
