"""Check this machine's GPU in under 10 minutes, with no download, and print one table.

    make gpu-check
    python utils/gpu_check.py --reduced    # tiny sizes on any device, to test this script

It times a training step of D0 at 512 pixels, with batch size 8 and 3 classes, beside effdet's. Both use channels-last
and the same mixed precision. Then it trains D0 from scratch on generated shapes, and runs the tests that need a GPU.
Each check has its own process and time limit. The exit status is 1 if a check fails.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import psutil
import torch

from efficientdet.common import device as devices
from efficientdet.common.console import format_table
from efficientdet.data.synthetic import generate_shapes
from efficientdet.errors import InputError

ROOT = Path(__file__).resolve().parent.parent
WARMUP_STEPS = 2
TIME_LIMIT_SECONDS = 570  # for all checks together


class Sizes(NamedTuple):
    """How much work the checks do."""

    image_size: int
    batch_size: int
    steps: int
    num_images: int
    training_flags: str
    min_ap50: float


FULL = Sizes(512, 8, 30, 320, "--image_size 192x160 --batch_size 16 --num_epochs 15 --val_interval 5", 0.5)
REDUCED = Sizes(128, 2, 1, 8, "--image_size 64 --backbone test_efficientnet --num_epochs 1", 0.0)


class Row(NamedTuple):
    """The outcome of a check."""

    name: str
    status: str  # ok, skipped or FAILED
    seconds: float
    details: str


class CheckFailed(Exception):
    """The message goes in the table."""


@dataclass
class Checks:
    """Each check returns its details, or None if it does not apply, or raises CheckFailed."""

    sizes: Sizes
    scratch: Path
    deadline: float  # a time.monotonic()
    our_speed: float | None = None

    def our_step(self) -> str:
        sizes = self.sizes
        flags = f"-c 0 --image_size {sizes.image_size} --batch_size {sizes.batch_size} --steps {sizes.steps}"
        results = json.loads(
            self.python(90, "-m", "efficientdet", "benchmark", *flags.split(), "--only=step", "--json")
        )
        self.our_speed = results["images_per_second"]
        return describe_step(results)

    def effdet_step(self) -> str:
        results = json.loads(self.python(90, __file__, "--measure_effdet", *["--reduced"] * (self.sizes == REDUCED)))
        ratio = f"; ours is {self.our_speed / results['images_per_second']:.2f} times as fast" if self.our_speed else ""
        return describe_step(results) + ratio

    def training(self) -> str:
        data = generate_shapes(self.scratch / "shapes", train=self.sizes.num_images, val=self.sizes.num_images // 8)
        run = self.scratch / "run"
        flags = "--data", data, "--output", run, "--cache_dir", self.scratch, "--pretrained", "none"
        self.python(180, "-m", "efficientdet", "train", *flags, *self.sizes.training_flags.split())
        last = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])
        details = f"mAP50 {last['AP50']:.2f} after {last['step']} steps, {last['skipped_steps']} skipped"
        if last["AP50"] < self.sizes.min_ap50:
            raise CheckFailed(f"{details}; expected at least {self.sizes.min_ap50}")
        return details

    def tests(self) -> str | None:
        report = self.scratch / "tests.xml"
        self.python(TIME_LIMIT_SECONDS, "-m", "pytest", "-q", "tests/training/test_gpu.py", f"--junitxml={report}")
        (suite,) = ElementTree.parse(report).getroot()
        skipped = int(suite.attrib["skipped"])
        passed = int(suite.attrib["tests"]) - skipped
        return f"{passed} passed, {skipped} skipped" if passed else None

    def python(self, max_seconds: float, *arguments: object) -> str:
        """Return the standard output of Python with `arguments`. Its standard error goes to the console."""
        seconds = max(min(max_seconds, self.deadline - time.monotonic()), 0)
        command = [sys.executable, *map(str, arguments)]
        with psutil.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, errors="replace") as process:
            try:
                output, _ = process.communicate(timeout=seconds)
            except subprocess.TimeoutExpired:
                for each in (*process.children(recursive=True), process):  # Its workers would keep the GPU busy.
                    with suppress(psutil.NoSuchProcess):
                        each.kill()
                raise CheckFailed(f"not finished after {seconds:.0f} seconds") from None
        if process.returncode:
            print(output, file=sys.stderr)
            raise CheckFailed(f"exit status {process.returncode}; see the output above")
        return output


def describe_step(results: dict) -> str:
    return f"{results['images_per_second']:.1f} images/s in {results['precision']}, {results['peak_memory_mb']:.0f} MB"


def measure_effdet(sizes: Sizes, device: torch.device) -> dict[str, object]:
    """Time effdet's training step, with the precision and the cuDNN tuning that our own step gets on `device`."""
    import effdet

    devices.set_device(device)
    precision = devices.fastest_precision(device, cpu_kernels=False)
    size = sizes.image_size
    options = {"pretrained_backbone": False, "bench_labeler": True, "image_size": (size, size)}
    model = effdet.create_model("tf_efficientdet_d0", "train", 3, **options)
    model.to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=devices.supports_fused_optimizer(device))
    scaler = torch.amp.GradScaler(device.type, enabled=precision == "fp16")
    images = torch.randn(sizes.batch_size, 3, size, size).to(device, memory_format=torch.channels_last)
    boxes = size * torch.tensor([[0.1, 0.1, 0.25, 0.3], [0.6, 0.4, 0.75, 0.55]]).repeat(sizes.batch_size, 1, 1)
    targets = {"bbox": boxes.to(device), "cls": torch.ones(sizes.batch_size, 2, device=device)}
    times = []
    for _ in range(WARMUP_STEPS + sizes.steps):
        start = time.perf_counter()
        with devices.autocast(device, precision):
            loss = model(images, targets)["loss"]
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        devices.synchronize(device)
        times.append(time.perf_counter() - start)
    return {
        "images_per_second": sizes.batch_size / statistics.median(times[WARMUP_STEPS:]),
        "precision": precision,
        "peak_memory_mb": devices.peak_memory_mb(device),
    }


def run_check(name: str, check: Callable[[], str | None]) -> Row:
    """Run `check`. A failure becomes a row, so that the other checks still run."""
    print(f"{name}...", file=sys.stderr)
    start = time.monotonic()
    try:
        details = check()
        status = "ok" if details else "skipped"
    except CheckFailed as error:
        details = str(error)
        status = "FAILED"
    return Row(name, status, time.monotonic() - start, details or "needs a GPU")


def report(rows: list[Row], device: torch.device) -> int:
    """Print the table of `rows`, and return the exit status."""
    print(f"\n{devices.describe_device(device)}, torch {torch.__version__}")
    cells = [(row.name, row.status, f"{row.seconds:.0f}", row.details) for row in rows]
    print(format_table([("Check", "Result", "Seconds", "Details"), *cells]))
    return int(any(row.status == "FAILED" for row in rows))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--reduced", action="store_true", help="Use tiny sizes, and the CPU if there is no GPU.")
    parser.add_argument("--measure_effdet", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    sizes = REDUCED if args.reduced else FULL
    try:
        device = devices.choose_device()
    except InputError as error:
        parser.error(str(error))
    if device.type == "cpu" and not args.reduced:
        parser.error("torch finds no GPU that it can use. --reduced tries this script on the CPU.")
    if args.measure_effdet:
        print(json.dumps(measure_effdet(sizes, device)))
        return 0
    with tempfile.TemporaryDirectory() as scratch:
        checks = Checks(sizes, Path(scratch), time.monotonic() + TIME_LIMIT_SECONDS)
        rows = [
            run_check("Our training step", checks.our_step),
            run_check("effdet's training step", checks.effdet_step),
            run_check("A short training", checks.training),
            run_check("GPU tests", checks.tests),
        ]
    return report(rows, device)


if __name__ == "__main__":
    sys.exit(main())
