"""Kill a run at random moments, resume it with other worker counts, and compare its end with an unbroken run's.

python utils/kill_and_resume.py --kills 50 [--devices 2]
"""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from efficientdet.data.synthetic import generate_shapes

TIMINGS = ("seconds", "images_per_second", "train/images_per_second")


def start(data: Path, run: Path, args: argparse.Namespace, workers: int) -> subprocess.Popen:
    flags = {
        "data": data, "output": run, "backbone": "test_efficientnet", "pretrained": "none", "compound_coef": 1,
        "image_size": 64, "augment": "strong", "batch_size": 5, "num_epochs": 2 * args.kills + 1, "val_interval": 2,
        "save_interval": 2, "device": "cpu", "devices": args.devices, "num_workers": workers,
    }  # fmt: skip
    words = [str(word) for key, value in flags.items() for word in (f"--{key}", value)]
    with run.with_suffix(".log").open("a") as log:
        return subprocess.Popen(
            [sys.executable, "-m", "efficientdet", "train", "--resume", *words], stdout=log, stderr=log
        )


def stamp(file: Path) -> int:
    return file.stat().st_mtime_ns if file.exists() else 0


def kill_once(process: subprocess.Popen, last: Path, pause: float) -> bool:
    """The pause counts from the save that every start makes, so that kills fall in training and not in the imports."""
    before = stamp(last)
    while stamp(last) == before and process.poll() is None:
        time.sleep(0.005)
    time.sleep(pause)
    process.kill()
    return process.wait() == -signal.SIGKILL


def finish(process: subprocess.Popen, run: Path) -> None:
    if process.wait():
        sys.exit(run.with_suffix(".log").read_text())


def all_that_counts(run: Path) -> dict:
    last, best = (torch.load(run / name, weights_only=True) for name in ("last.pth", "best.pth"))
    stepper = last["training"]["stepper"]
    tensors = [*last["model"].values(), *best["model"].values(), *stepper["weights"].values()]
    tensors += [tensor for moments in stepper["optimiser"].values() for tensor in moments.values()]
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    events = [
        event for file in sorted((run / "tensorboard").iterdir()) for event in LegacyEventFileLoader(str(file)).Load()
    ]
    return {
        "weights": [tensor.contiguous().numpy().tobytes() for tensor in tensors],
        "metrics": [{key: value for key, value in line.items() if key not in TIMINGS} for line in lines],
        "curves": [(e.step, v.SerializeToString()) for e in events for v in e.summary.value if v.tag not in TIMINGS],
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    rng = random.Random(args.seed)
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    with tempfile.TemporaryDirectory() as scratch:
        data = generate_shapes(Path(scratch) / "data", train=22, val=5, size=(96, 80))
        unbroken, broken = Path(scratch) / "unbroken", Path(scratch) / "broken"
        finish(start(data, unbroken, args, 0), unbroken)
        final = json.loads((unbroken / "metrics.jsonl").read_text().splitlines()[-1])
        span = 1.5 * final["seconds"] / args.kills  # so that the kills spread over most of the run
        kills = sum(
            kill_once(start(data, broken, args, (number + 1) % 3), broken / "last.pth", rng.uniform(0.2, 1) * span)
            for number in range(args.kills)
        )
        finish(start(data, broken, args, 1), broken)
        expected, found = all_that_counts(unbroken), all_that_counts(broken)
        resumed = [
            line.split(" at step ")[1].split(",")[0]
            for line in broken.with_suffix(".log").read_text().splitlines()
            if line.startswith("Resuming")
        ]
    same = {part: bool(expected[part]) and found[part] == expected[part] for part in expected}
    print(
        json.dumps({"kills": kills, "steps": final["step"], "resumed_at": list(map(int, resumed)), "identical": same})
    )
    return 0 if all(same.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
