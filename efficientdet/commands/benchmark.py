"""The functions of the command `benchmark`: the throughput of training, and the latency of a trained model."""

from typing import Any

from efficientdet.commands import flags
from efficientdet.commands.arguments import parse_arguments
from efficientdet.config import parsers
from efficientdet.config.settings import Settings
from efficientdet.errors import InputError
from efficientdet.weights.paths import can_run_code, resolve_model_path

LATENCY_IMAGE_SIZE = (640, 480)
_LATENCY_SETTINGS = {
    "compound_coef",
    "model",
    "image_size",
    "batch_size",
    "device",
    "precision",
    "max_detections",
    "nms_threshold",
}

FLAGS = [
    *flags.TRAINING_DATA_FLAGS,
    *map(flags.setting, ("num_workers", "cache", "model", "compound_coef", "backbone", "image_size", "pretrained")),
    *map(flags.setting, ("recipe", "batch_size", "optim", "head_only", "freeze_bn", "seed", "augment", "mosaic")),
    *map(flags.setting, ("tile", "max_detections", "nms_threshold")),
    *flags.settings_in("Hardware"),
    flags.Flag(
        "only",
        "Workload",
        parsers.choice("step", "loader", "both"),
        "step|loader|both",
        "Measure only this part. (default: all three)",
    ),
    *(
        flags.Flag(name, "Workload", parsers.integer(minimum, 100_000), "N", f"{help} (default: {default})", default)
        for name, minimum, default, help in (
            ("steps", 1, 6, "The number of steps to time."),
            ("classes", 1, 3, "The number of classes, unless the dataset has more."),
            ("boxes", 0, 2, "Boxes per image, when the training step is measured alone."),
        )
    ),
    flags.weights_flag(
        "Measure the inference latency of this checkpoint or export instead, by default at batch size 1.", "Latency"
    ),
    flags.switch("allow_pickle", "Latency", "Allow a .pt2 file, although loading one can run any code.", False),
]


def benchmark_training(**keywords: Any) -> dict[str, Any] | None:
    """Measure throughput with the flags in `keywords`. Return the `--json` document, or None on other ranks than 0."""
    from efficientdet.data.index.build import require_data

    args = parse_arguments(FLAGS, keywords)
    settings = Settings(**args.values)
    if settings.has_dataset and args.only != "step":
        require_data(settings)

    from efficientdet.benchmark.throughput import PARTS, Workload, benchmark

    parts = (args.only,) if args.only else tuple(PARTS)
    workload = Workload(args.steps, args.classes, args.boxes, parts, default_batch="batch_size" not in args.values)
    return benchmark(settings, workload)


def benchmark_latency(**keywords: Any) -> tuple[dict[str, Any], bool]:
    """Time the model that the flags in `keywords` name. Return the `--json` document, and whether its graph has NMS."""
    args = parse_arguments(FLAGS, keywords)
    unused = sorted(args.flags.keys() - _LATENCY_SETTINGS)
    if unused or args.only:
        raise InputError(f"--{[*unused, 'only'][0]} applies to the benchmark of training. Leave it out with -w.")
    if can_run_code(args.weights) and not args.allow_pickle:
        raise InputError(f"{args.weights}: loading this program can run code. If you trust it, add --allow_pickle.")
    weights = resolve_model_path(args.weights, args.allow_pickle)

    import torch

    from efficientdet.exporters.verify import synthetic_images
    from efficientdet.inference.latency import measure_latency
    from efficientdet.inference.model_loader import ModelLoader

    loader = ModelLoader.create(args.values, args.flags)
    backend = loader.build_backend(weights, loader.load_checkpoint(weights))
    batch_size = args.flags.get("batch_size") or backend.batch_size or 1
    latency = measure_latency(backend, synthetic_images(LATENCY_IMAGE_SIZE)[0], args.steps, batch_size)
    conditions = {"device": str(backend.device), "threads": torch.get_num_threads(), "batch_size": batch_size}
    document = {"file": str(weights), **conditions, **latency._asdict(), "images_per_second": 1000 / latency.total_ms}
    return document, bool(getattr(backend, "graph_nms", None))
