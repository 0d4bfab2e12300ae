"""Detect in pictures, folders, patterns and video. Writes drawn copies and predictions.json."""

import argparse
from pathlib import Path
from typing import Any

from efficientdet.cli.flags import Parser, argument_type
from efficientdet.cli.model_flags import FOR_OTHER_PROJECTS, add_model_flags, add_running_flags, model_settings
from efficientdet.common.console import format_table, printable
from efficientdet.config import parsers
from efficientdet.errors import require_extra
from efficientdet.weights.paths import model_file


def add_arguments(parser: Parser) -> None:
    parser.usage = "%(prog)s -w FILE SOURCE... [options]"
    parser.group("Data").add_argument(
        "sources", metavar="SOURCE", nargs="+", type=argument_type(parsers.path),
        help="A picture, a video, a folder of them, or a pattern such as 'photos/**/*.jpg'.",
    )  # fmt: skip
    add_model_flags(parser, "A checkpoint, a run folder or an exported .onnx file.")
    parser.add_project(FOR_OTHER_PROJECTS)
    parser.group("Model").add_argument(
        "--threshold", metavar="T", type=argument_type(parsers.number(0, 1)),
        help="The lowest score that is reported. (default: the best in validation, else 0.3)",
    )  # fmt: skip
    add_running_flags(parser)
    parser.group("Output").add_argument(
        "--output", metavar="DIR", type=argument_type(parsers.path), default=Path("predictions"),
        help="Where the results go. (default: predictions)",
    )  # fmt: skip
    parser.add_switch("Output", "--draw", "Write a drawn copy of each source. (default: True)", True)
    parser.add_switch("Output", "--coco", "Also write annotations.coco.json, for labeling tools. (default: False)")


def run(args: argparse.Namespace) -> dict[str, Any]:
    from efficientdet.inference.sources import find_sources, require_safe_copies

    (flags, _), weights = model_settings(args), model_file(args.weights)
    sources = find_sources(args.sources, args.output)
    if all(source.is_video for source in sources):
        require_extra("video", "Video", "av")
    if args.draw:
        require_safe_copies(sources)

    from efficientdet.inference.backends import ModelLoader
    from efficientdet.inference.pipeline import Pipeline, default_threshold
    from efficientdet.inference.predict import PREDICTIONS, predict

    request = ModelLoader.of(args.project, flags)
    runner = request.runner(weights, request.checkpoint(weights))
    threshold = default_threshold(runner) if args.threshold is None else args.threshold
    pipeline = Pipeline(runner, threshold, args.tile, request.flags.batch_size, request.flags.num_workers)
    tally = predict(pipeline, sources, args.output, draw=args.draw, coco=args.coco)

    counts = {"Pictures": tally.images, "Video frames": tally.frames, "Unreadable files": len(tally.unreadable)}
    print(" ".join(f"{name}: {count:,}." for name, count in counts.items() if count))
    if tally.found:
        rows = [[name, f"{count:,}"] for name, count in tally.found.most_common()]
        print(format_table([["Class", f"Found at score {threshold:.2f} or more"], *rows]))
    else:
        print(f"Nothing was found at score {threshold:.2f} or more. A lower --threshold shows weaker detections.")
    print(printable(f"Wrote {args.output / PREDICTIONS}{', with the drawn copies beside it' if args.draw else ''}."))
    return {**vars(tally), "threshold": threshold, "predictions": str(args.output / PREDICTIONS)}
