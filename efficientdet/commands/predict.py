"""The function of the command `predict`, which writes files. Programs use `efficientdet.load` instead."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from efficientdet.commands import flags
from efficientdet.commands.arguments import parse_arguments
from efficientdet.config import parsers
from efficientdet.config.model_paths import resolve_model_path
from efficientdet.data.index.prediction_folder import PREDICTIONS
from efficientdet.data.live import LiveSource
from efficientdet.errors import InputError, require_extra
from efficientdet.inference.tracking.line import parse_line
from efficientdet.inference.tracking.options import resolve_tracking
from efficientdet.runtime.thresholds import parse_thresholds, resolve_thresholds, select_classes

FLAGS = [
    flags.weights_flag("A checkpoint, a run folder or an exported .onnx or .tflite file.", required=True),
    *flags.MODEL_FLAGS,
    flags.THIRD_PARTY_PROJECT_FLAG,
    flags.Flag(
        "threshold",
        "Model",
        parse_thresholds,
        "T",
        "The score (confidence) threshold: a number, per_class for each class's best in validation, or values by "
        "name, such as cat=0.4,dog=0.25. (default: the one with the best F1 in validation, else 0.3)",
        aliases=("conf",),
    ),
    flags.Flag("classes", "Model", parsers.text, "NAMES", "Report only these classes, such as cat,dog. (default: all)"),
    flags.switch(
        "agnostic_nms", "Model", "Class-agnostic NMS: give each object only its best label. (default: the checkpoint's)"
    ),
    flags.TTA_FLAG,
    *flags.INFERENCE_FLAGS,
    flags.switch("track", "Video", "Give each object an id that lasts across frames, and count them. (default: False)"),
    flags.Flag(
        "line",
        "Video",
        parse_line,
        "X1,Y1,X2,Y2",
        "Count the objects that cross this line, in pixels. It implies --track.",
    ),
    flags.Flag(
        "frame_stride",
        "Video",
        parsers.integer(1),
        "N",
        "Use every Nth frame. (default: 1)",
        1,
        aliases=("vid_stride",),
    ),
    flags.Flag(
        "output", "Output", flags.path, "DIR", "The folder for the results. (default: predictions)", Path("predictions")
    ),
    flags.switch("draw", "Output", "Write a copy of each source with its boxes drawn. (default: True)", True),
    flags.switch(
        "coco",
        "Output",
        "Also write dataset/, with clean images and COCO labels, and annotations.coco.json. (default: False)",
        False,
    ),
    flags.switch("yolo", "Output", "Also write dataset/, with clean images and YOLO labels. (default: False)", False),
]


def predict(inputs: Sequence[Path | LiveSource], **keywords: Any) -> tuple[dict[str, Any], bool]:
    """Detect objects in `inputs`, with the flags in `keywords`, and write the results.

    Returns:
        The `--json` document, and whether its time per image includes the model's warm-up.
    """
    from efficientdet.inference.predict.sources import check_no_overwrite, find_sources

    args = parse_arguments(FLAGS, keywords)
    weights = resolve_model_path(args.weights)
    sources = find_sources(inputs, args.output)
    if all(source.is_video for source in sources):
        require_extra("video", "Video", "av")
    tracking = resolve_tracking(args.track, args.line)
    if tracking is not None and not any(source.is_video for source in sources):
        raise InputError("--track and --line need a video, a camera or a stream, but all the sources are images.")
    if args.draw:
        check_no_overwrite(sources)

    from efficientdet.inference.model_loader import ModelLoader
    from efficientdet.inference.predict import files

    loader = ModelLoader.create(args.values, args.flags, args.agnostic_nms, bool(args.tta))
    pipeline = loader.build_pipeline(weights, loader.load_checkpoint(weights))
    spec = pipeline.backend.spec.runtime
    thresholds = resolve_thresholds(spec, args.threshold)
    classes = select_classes(spec, args.classes)
    pipeline = replace(pipeline, threshold=thresholds.by_label(spec.classes, classes), agnostic_nms=spec.agnostic_nms)
    counts = files.predict(
        pipeline,
        sources,
        args.output,
        draw=args.draw,
        coco=args.coco,
        yolo=args.yolo,
        tracking=tracking,
        frame_stride=args.frame_stride,
    )
    document = {
        **vars(counts),
        "threshold": thresholds.shared,
        "class_thresholds": {name: own for name, own in thresholds.by_class.items() if not classes or name in classes},
        "predictions": str(args.output / PREDICTIONS),
    }
    return document, not pipeline.timer.later_inputs
