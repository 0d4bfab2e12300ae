"""Check that this checkout trains to bit-identical weights as an earlier commit, and resumes that commit's runs.

python utils/compare_with_commit.py [--commit HEAD]

Use it after a refactoring that must not change results. It needs a git clone with that commit. Against release
0.1.0, whose default recipe was another, the new runs get the flags of the changelog's upgrade steps.
"""

import argparse
import io
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import torch

from efficientdet.data.synthetic import generate_shapes

ROOT = Path(__file__).parent.parent
COMMON_FLAGS = (
    "--backbone test_efficientnet --pretrained none --image_size 64 --batch_size 5 --num_epochs 3 --device cpu"
)
CASES = {
    "one process": "-c 1 --augment strong",
    "two processes": "-c 1 --augment strong --devices 2",
    "paper recipe": "--recipe paper --precision fp32 --accumulate 2 --freeze_bn",
}
RELEASE_0_1 = "22758ac"
RECIPE_OF_0_1 = "--share_class_weights False --progressive_freezing False --object_crop 0 --rotation 0 --mixup 0"
RECIPE_OF_0_1 += " --anchors_per_box 12"


def train(source: Path, *flags: object) -> None:
    """Run the train.py of the source tree `source`."""
    environment = os.environ | {"PYTHONPATH": str(source), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, source / "train.py", *map(str, flags)]
    subprocess.run(command, env=environment, cwd=source, check=True, stdout=subprocess.DEVNULL)


def weights(run: Path) -> list[bytes]:
    """Return the EMA weights, the live weights and the optimizer state of `run`."""
    checkpoint = torch.load(run / "last.pth", weights_only=True)
    training = checkpoint["training"]["stepper"]
    groups = checkpoint["model"], training["weights"], *training["optimiser"].values()
    return [tensor.contiguous().numpy().tobytes() for group in groups for tensor in group.values()]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--commit", default="HEAD")
    commit = parser.parse_args().commit
    commit_hash = subprocess.check_output(["git", "rev-parse", f"{commit}^0"], cwd=ROOT, text=True)
    is_release = commit_hash.startswith(RELEASE_0_1)
    if is_release:
        print(f"The default recipe has changed since {commit}, so its new runs get {RECIPE_OF_0_1}", flush=True)
    failures = 0
    with tempfile.TemporaryDirectory() as scratch:
        old_tree = Path(scratch) / "source"
        archive = subprocess.check_output(["git", "archive", commit], cwd=ROOT)
        with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
            tar.extractall(old_tree, filter="data")
        data = generate_shapes(Path(scratch) / "data", train=22, val=5, size=(96, 80))
        for name, case_flags in CASES.items():
            flags = "--data", data, *COMMON_FLAGS.split(), *case_flags.split()
            old, new, resumed = (Path(scratch) / name / run for run in ("old", "new", "resumed"))
            train(old_tree, *flags, "--output", old)
            upgrade_flags = RECIPE_OF_0_1.split() if is_release and "--recipe paper" not in case_flags else []
            train(ROOT, *flags, *upgrade_flags, "--output", new)
            train(old_tree, *flags, "--output", resumed, "--max_time", "0.001s")
            train(ROOT, "--resume", resumed)
            for title, run in (("new run", new), ("resumed run", resumed)):
                identical = weights(run) == weights(old)
                failures += not identical
                print(f"{name}, {title}: {'bit-identical to' if identical else 'DIFFERS from'} {commit}", flush=True)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
