"""Detect objects in images, videos, a camera or a stream. Writes annotated copies and predictions.json."""

import argparse
from pathlib import Path
from typing import Any

from efficientdet.cli.flags import Parser, argument_type
from efficientdet.cli.model_flags import (
    PROJECT_PURPOSE,
    add_inference_flags,
    add_model_flags,
    add_tta_flag,
    model_settings,
)
from efficientdet.common.console import format_table, printable
from efficientdet.config import parsers
from efficientdet.data.index.prediction_folder import PREDICTIONS
from efficientdet.errors import require_extra
from efficientdet.inference.predict.live import parse_source
from efficientdet.weights.paths import resolve_model_path


def add_arguments(parser: Parser) -> None:
    """Add the flags of `predict` to `parser`."""
    parser.usage = "%(prog)s -w FILE SOURCE... [options]"
    parser.group("Data").add_argument(
        "sources",
        metavar="SOURCE",
        nargs="+",
        type=argument_type(parse_source),
        help="An image, a video, a folder of them, a glob pattern such as 'photos/**/*.jpg', a camera such as 0, or an "
        "rtsp:// or http:// URL.",
    )
    add_model_flags(parser, "A checkpoint, a run folder or an exported .onnx or .tflite file.")
    parser.add_project(PROJECT_PURPOSE)
    parser.group("Model").add_argument(
        "--threshold",
        "--conf",
        metavar="T",
        type=argument_type(parsers.number(0, 1)),
        help="The score (confidence) threshold. (default: the one with the best F1 in validation, else 0.3)",
    )
    parser.add_switch(
        "Model",
        "--agnostic_nms",
        "Class-agnostic NMS: give each object only its best label. (default: the checkpoint's)",
        None,
    )
    add_tta_flag(parser)
    add_inference_flags(parser)
    parser.group("Output").add_argument(
        "--output",
        metavar="DIR",
        type=argument_type(parsers.path),
        default=Path("predictions"),
        help="The folder for the results. (default: predictions)",
    )
    parser.add_switch("Output", "--draw", "Write a copy of each source with its boxes drawn. (default: True)", True)
    parser.add_switch(
        "Output",
        "--coco",
        "Also write dataset/, with clean images and COCO labels, and annotations.coco.json. (default: False)",
    )
    parser.add_switch("Output", "--yolo", "Also write dataset/, with clean images and YOLO labels. (default: False)")


def run(args: argparse.Namespace) -> dict[str, Any]:
    """Predict as `args` says, print the number of detections per class, and return the counts."""
    from efficientdet.inference.predict.sources import check_no_overwrite, find_sources

    values, flags = model_settings(args)
    weights = resolve_model_path(args.weights)
    sources = find_sources(args.sources, args.output)
    if all(source.is_video for source in sources):
        require_extra("video", "Video", "av")
    if args.draw:
        check_no_overwrite(sources)

    from efficientdet.inference.model_loader import ModelLoader
    from efficientdet.inference.pipeline import Pipeline, default_threshold
    from efficientdet.inference.predict.files import predict

    loader = ModelLoader.create(values, flags, args.agnostic_nms, bool(args.tta))
    backend = loader.build_backend(weights, loader.load_checkpoint(weights))
    threshold = default_threshold(backend) if args.threshold is None else args.threshold
    pipeline = Pipeline(
        backend, threshold, args.tile, loader.flags.batch_size, loader.flags.num_workers, backend.spec.agnostic_nms
    )
    counts = predict(pipeline, sources, args.output, draw=args.draw, coco=args.coco, yolo=args.yolo)

    totals = {"Images": counts.images, "Video frames": counts.frames, "Unreadable files": len(counts.unreadable)}
    print(" ".join(f"{name}: {count:,}." for name, count in totals.items() if count))
    warm_up = "" if pipeline.timer.later_inputs else ", including its warm-up"
    print(f"The model took {counts.ms_per_image:.1f} ms per image{warm_up}.")
    if counts.found:
        rows = [[name, f"{count:,}"] for name, count in counts.found.most_common()]
        print(format_table([["Class", f"Detections with score {threshold:.2f} or more"], *rows]))
    else:
        print(f"No detection has a score of {threshold:.2f} or more. A lower --threshold shows weaker detections.")
    print(printable(f"Wrote {args.output / PREDICTIONS}{', and the annotated copies beside it' if args.draw else ''}."))
    if counts.dataset is not None:
        print(
            printable(
                f"The clean images and the model's labels are in {counts.dataset}. Correct the labels before training."
            )
        )
    return {**vars(counts), "threshold": threshold, "predictions": str(args.output / PREDICTIONS)}
