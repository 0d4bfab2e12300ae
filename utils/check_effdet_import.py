"""Train effdet's tf_efficientdet_d0, then score its checkpoint with effdet's pipeline and with our eval.py.

    python utils/check_effdet_import.py datasets/bccd

The dataset has train/, val/ and annotations/instances_{train,val}.json, with category ids from 1.
Prints one JSON line, and exits 1 if the two APs differ by more than the tolerance.
"""

import argparse
import contextlib
import json
import random
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import effdet
import torch
from effdet.data import transforms
from effdet.data.parsers import CocoParserCfg
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor
from torch.utils.data import DataLoader

MODEL = "tf_efficientdet_d0"
TOLERANCE = 0.005
BATCH_SIZE, PEAK_LR = 8, 6e-3


def open_split(root: Path, name: str, transform: Any) -> effdet.DetectionDatset:
    labels = CocoParserCfg(ann_filename=str(root / "annotations" / f"instances_{name}.json"))
    return effdet.DetectionDatset(root / name, effdet.create_parser("coco", cfg=labels), transform=transform)


def batches(split: effdet.DetectionDatset, training: bool) -> Iterator[tuple[Tensor, dict[str, Tensor]]]:
    """What effdet's own loader gives. That one normalizes on CUDA only."""
    collate = effdet.data.loader.DetectionFastCollate()
    for pixels, target in DataLoader(split, BATCH_SIZE, shuffle=training, drop_last=training, collate_fn=collate):
        images = (pixels.permute(0, 2, 3, 1) / 255 - torch.tensor(IMAGENET_DEFAULT_MEAN)).contiguous()
        yield (images / torch.tensor(IMAGENET_DEFAULT_STD)).permute(0, 3, 1, 2), target


def train(root: Path, side: int, epochs: int) -> effdet.EfficientDet:
    """From scratch, with mild zoom and quick BatchNorm statistics, so that minutes give a model worth scoring."""
    zoom = transforms.RandomResizePad(side, (0.8, 1.25), "bilinear", transforms.resolve_fill_color("mean"))
    split = open_split(root, "train", transforms.Compose([transforms.RandomFlip(), zoom, transforms.ImageToNumpy()]))
    config = effdet.get_efficientdet_config(MODEL)
    config.norm_kwargs.momentum = 0.1
    bench = effdet.create_model_from_config(
        config, "train", max(split.parser.cat_ids), image_size=(side, side), pretrained_backbone=False,
        bench_labeler=True,
    ).to(memory_format=torch.channels_last)  # fmt: skip
    optimizer = torch.optim.AdamW(bench.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, PEAK_LR, epochs * (len(split) // BATCH_SIZE), pct_start=0.1
    )
    for epoch in range(1, epochs + 1):
        for images, target in batches(split, training=True):
            loss = bench(images, target)["loss"]
            loss.backward()
            torch.nn.utils.clip_grad_norm_(bench.parameters(), 10)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        print(f"Epoch {epoch}/{epochs}: loss {loss.item():.3f}", flush=True)
    return effdet.unwrap_bench(bench)


def effdets_ap(network: effdet.EfficientDet, root: Path, side: int) -> float:
    split = open_split(root, "val", transforms.transforms_coco_eval(side, use_prefetcher=True))
    bench, evaluator = effdet.DetBenchPredict(network).eval(), effdet.CocoEvaluator(split)
    with torch.no_grad():
        for images, target in batches(split, training=False):
            evaluator.add_predictions(bench(images, target), target)
    return float(evaluator.evaluate())


def our_ap(weights: Path, root: Path, side: int) -> float:
    script = Path(__file__).parent.parent / "eval.py"
    words = [sys.executable, script, "--data", root, "-w", weights, "--image_size", side, "--json"]
    done = subprocess.run(list(map(str, words)), stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout)["AP"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("--image_size", type=int, default=256, help="a multiple of 128 (default: 256)")
    parser.add_argument("--epochs", type=int, default=12, help="(default: 12)")
    parser.add_argument("--keep", type=Path, metavar="FILE", help="where to leave effdet's checkpoint")
    args = parser.parse_args()
    random.seed(0)
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(sys.stderr):
        weights = args.keep or Path(scratch) / "model_best.pth.tar"
        network = train(args.dataset, args.image_size, args.epochs)
        torch.save(
            {"arch": MODEL, "state_dict": network.state_dict(), "args": argparse.Namespace(model=MODEL)}, weights
        )
        theirs, ours = (
            effdets_ap(network, args.dataset, args.image_size),
            our_ap(weights, args.dataset, args.image_size),
        )
    print(json.dumps({"effdet_AP": round(theirs, 5), "our_AP": round(ours, 5)}))
    return int(abs(theirs - ours) > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
