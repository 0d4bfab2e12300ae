"""Train effdet's tf_efficientdet_d0, then score its checkpoint with effdet's pipeline and with our eval.py.

    python utils/check_effdet_import.py datasets/bccd

The dataset has train/, val/ and annotations/instances_{train,val}.json, with category ids from 1.
Prints one JSON line, and exits 1 if the two mAP50-95 values differ by more than the tolerance.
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
BATCH_SIZE = 8
PEAK_LR = 6e-3


def open_split(root: Path, name: str, transform: Any) -> effdet.DetectionDatset:
    """Return the split `name` of the dataset in `root` as effdet's dataset, with `transform`."""
    parser_config = CocoParserCfg(ann_filename=str(root / "annotations" / f"instances_{name}.json"))
    return effdet.DetectionDatset(root / name, effdet.create_parser("coco", cfg=parser_config), transform=transform)


def batches(split: effdet.DetectionDatset, training: bool) -> Iterator[tuple[Tensor, dict[str, Tensor]]]:
    """Yield normalized (N, 3, H, W) images and targets of `split`, like effdet's own loader, which needs CUDA."""
    collate = effdet.data.loader.DetectionFastCollate()
    for pixels, target in DataLoader(split, BATCH_SIZE, shuffle=training, drop_last=training, collate_fn=collate):
        images = (pixels.permute(0, 2, 3, 1) / 255 - torch.tensor(IMAGENET_DEFAULT_MEAN)).contiguous()
        yield (images / torch.tensor(IMAGENET_DEFAULT_STD)).permute(0, 3, 1, 2), target


def train(root: Path, image_size: int, epochs: int) -> effdet.EfficientDet:
    """Train from scratch on the dataset in `root`, for `epochs` epochs at `image_size`.

    Mild scale jitter and a high BatchNorm momentum give a usable model within minutes.
    """
    scale_jitter = transforms.RandomResizePad(
        image_size, (0.8, 1.25), "bilinear", transforms.resolve_fill_color("mean")
    )
    split = open_split(
        root, "train", transforms.Compose([transforms.RandomFlip(), scale_jitter, transforms.ImageToNumpy()])
    )
    config = effdet.get_efficientdet_config(MODEL)
    config.norm_kwargs.momentum = 0.1
    bench = effdet.create_model_from_config(
        config,
        "train",
        max(split.parser.cat_ids),
        image_size=(image_size, image_size),
        pretrained_backbone=False,
        bench_labeler=True,
    ).to(memory_format=torch.channels_last)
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


def evaluate_with_effdet(network: effdet.EfficientDet, root: Path, image_size: int) -> float:
    """Return the mAP50-95 of `network` on the val split in `root` at `image_size`, as effdet scores it."""
    split = open_split(root, "val", transforms.transforms_coco_eval(image_size, use_prefetcher=True))
    bench = effdet.DetBenchPredict(network).eval()
    evaluator = effdet.CocoEvaluator(split)
    with torch.no_grad():
        for images, target in batches(split, training=False):
            evaluator.add_predictions(bench(images, target), target)
    return float(evaluator.evaluate())


def evaluate_with_our_script(weights: Path, root: Path, image_size: int) -> float:
    """Return the mAP50-95 of `weights` on the val split in `root` at `image_size`, as eval.py scores it."""
    script = Path(__file__).parent.parent / "eval.py"
    command = [sys.executable, script, "--data", root, "-w", weights, "--image_size", image_size, "--json"]
    result = subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, check=True)
    return json.loads(result.stdout)["AP"]


def main() -> int:
    """Run the comparison, and return the exit status."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("--image_size", type=int, default=256, help="a multiple of 128 (default: 256)")
    parser.add_argument("--epochs", type=int, default=12, help="(default: 12)")
    parser.add_argument("--keep", type=Path, metavar="FILE", help="where to save effdet's checkpoint")
    args = parser.parse_args()
    random.seed(0)
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as temp_dir, contextlib.redirect_stdout(sys.stderr):
        weights = args.keep or Path(temp_dir) / "model_best.pth.tar"
        network = train(args.dataset, args.image_size, args.epochs)
        torch.save(
            {"arch": MODEL, "state_dict": network.state_dict(), "args": argparse.Namespace(model=MODEL)}, weights
        )
        theirs = evaluate_with_effdet(network, args.dataset, args.image_size)
        ours = evaluate_with_our_script(weights, args.dataset, args.image_size)
    print(json.dumps({"effdet_AP": round(theirs, 5), "our_AP": round(ours, 5)}))
    return int(abs(theirs - ours) > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
