"""Check that runs with a time budget end on time, and compare each with an ordinary run of as many steps.

    python utils/check_time_budget.py datasets/bccd [--budgets 2m 10m] [FLAGS OF train]

It exits with status 1 if a run misses its budget by over 10%, or the ordinary run's mAP by over 0.02.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time

from efficientdet.common.console import format_table
from efficientdet.config.parsers import duration

DEFAULT_FLAGS = "--model lite0 --pretrained imagenet --image_size 256"


def train(*flags: object) -> tuple[float, dict]:
    """Run `train` with `flags` in a new process, and return its seconds and its `--json` document."""
    start = time.monotonic()
    command = [sys.executable, "-m", "efficientdet", "train", *map(str, flags), "--json"]
    output = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
    return time.monotonic() - start, json.loads(output)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--budgets", nargs="+", default=["2m", "10m"])
    args, flags = parser.parse_known_args()
    rows = [("", "seconds", "steps", "best mAP50-95", "last mAP50-95")]
    has_failed = False
    with tempfile.TemporaryDirectory() as scratch:
        common = "--data", args.data, "--saved_path", scratch, *(flags or DEFAULT_FLAGS.split())
        for budget in args.budgets:
            seconds, fitted = train(*common, "--time_budget", budget)
            first = fitted["metrics"][0]
            num_epochs = max(round(fitted["step"] * first["epoch"] / first["step"]), 1)
            ordinary_seconds, ordinary = train(*common, "--num_epochs", num_epochs)
            for name, taken, run in (
                (f"--time_budget {budget}", seconds, fitted),
                (f"--num_epochs {num_epochs}", ordinary_seconds, ordinary),
            ):
                scores = run["best_ap"], run["metrics"][-1]["AP"]
                rows.append((name, f"{taken:.0f}", run["step"], *(f"{score:.3f}" for score in scores)))
            has_failed |= abs(seconds / duration(budget) - 1) > 0.1 or fitted["best_ap"] < ordinary["best_ap"] - 0.02
    print(format_table(rows))
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
