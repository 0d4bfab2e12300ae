"""The functions of the command `benchmark`: training throughput, a trained model's latency, and the model sizes."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from efficientdet.commands import flags
from efficientdet.commands.arguments import parse_arguments
from efficientdet.config import parsers
from efficientdet.config.export_formats import EXPORT_FORMATS
from efficientdet.config.model_paths import can_run_code, resolve_model_path
from efficientdet.config.settings import Settings
from efficientdet.config.sizes import DEFAULT_MODEL
from efficientdet.errors import InputError, require_extra
from efficientdet.exporters.options import ExportOptions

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
_SIZES_SETTINGS = {*_LATENCY_SETTINGS, "backbone", "tile", *(flag.name for flag in flags.TRAINING_DATA_FLAGS)}
_CHECKPOINT_FORMAT = "pth"
_FORMATS = (_CHECKPOINT_FORMAT, *EXPORT_FORMATS)

FLAGS = [
    *flags.TRAINING_DATA_FLAGS,
    *map(flags.setting, ("num_workers", "cache")),
    flags.setting(
        "model",
        help="The model size, such as d0 or lite0. Several, such as lite0,lite1,d0, are compared by their inference "
        "latency, file size and FLOPs. (default: d0)",
    ),
    *map(flags.setting, ("compound_coef", "backbone", "image_size", "pretrained")),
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
    flags.Flag(
        "format",
        "Latency",
        parsers.choice(*_FORMATS),
        "|".join(_FORMATS),
        "Measure each --model in this format, without training it. pth is a checkpoint in PyTorch. onnx and tflite "
        "also take --precision int8. (default: pth, or onnx for int8)",
    ),
]


def compares_sizes(keywords: Mapping[str, Any]) -> bool:
    """Return whether the flags in `keywords` ask for `benchmark_sizes`, because training cannot take them."""
    return bool(keywords.get("format")) or "," in keywords.get("model", "") or _is_int8(keywords)


def split_size_flags(keywords: Mapping[str, Any]) -> tuple[list[str], dict[str, Any]]:
    """Return the list of models in `keywords` if it has several, and the flags without values that no setting takes."""
    rest = dict(keywords)
    models = []
    if "," in rest.get("model", ""):
        if "compound_coef" in rest:
            raise InputError("A list in --model cannot be used with -c. Leave out -c.")
        names = rest.pop("model").strip(", ").split(",")
        models = list(dict.fromkeys(parsers.parse_value("model", name, parsers.model) for name in names))
    if _is_int8(rest):
        del rest["precision"]
    return models, rest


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
    if compares_sizes(keywords):
        raise InputError(
            "With -w, the file decides the model and the format. Leave out --format, --precision int8 and a list in "
            "--model, or leave out -w to compare model sizes."
        )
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


def benchmark_sizes(**keywords: Any) -> dict[str, Any]:
    """Measure the untrained models that the flags in `keywords` name, and return the `--json` document."""
    from efficientdet.data.index.build import require_data

    models, rest = split_size_flags(keywords)
    args = parse_arguments(FLAGS, rest)
    unused = sorted(args.flags.keys() - _SIZES_SETTINGS)
    if unused or args.only:
        raise InputError(
            f"--{[*unused, 'only'][0]} applies to the benchmark of training. Leave it out to compare model sizes."
        )
    settings = Settings(**args.values)
    if settings.has_dataset:
        require_data(settings)
    # A project file describes training, so the hardware comes only from the flags.
    precision = "int8" if _is_int8(keywords) else args.flags.get("precision", "fp32")
    format = args.format or ("onnx" if precision == "int8" else _CHECKPOINT_FORMAT)
    batch_size = args.flags.get("batch_size", 1)
    options = _export_options(format, precision, batch_size)

    from efficientdet.benchmark.model_sizes import Target, compare_sizes, planned_specs

    specs = planned_specs(models or [settings.model_name or DEFAULT_MODEL], settings, args.classes)
    target = Target(options, options.precision if options else precision, args.flags.get("device", "auto"), batch_size)
    return compare_sizes(specs, target, args.steps, LATENCY_IMAGE_SIZE)


def _is_int8(keywords: Mapping[str, Any]) -> bool:
    return keywords.get("precision", "").strip().lower() == "int8"


def _export_options(format: str, precision: str, batch_size: int) -> ExportOptions | None:
    """Return None for a checkpoint."""
    if format == _CHECKPOINT_FORMAT:
        if precision == "int8":
            raise InputError("Only an export can be int8. Give --format onnx or --format tflite.")
        return None
    if precision == "bf16":
        raise InputError("An export cannot be bf16. Give --format pth, or another --precision.")
    options = ExportOptions(format, "fp32" if precision == "auto" else precision, batch_size=batch_size)
    require_extra(format, f"--format {format}", *EXPORT_FORMATS[format].modules)
    return replace(options, batch_size=None)  # as `export` writes it by default
