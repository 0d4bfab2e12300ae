"""Measure the throughput of training and of its data loader, or with -w the latency of a trained model.

No dataset or download is needed.
"""

import argparse
from typing import Any

from efficientdet.cli.flags import DATA_SETTINGS, Parser, argument_type, flag_settings, requested_settings
from efficientdet.common.console import format_table, log, printable
from efficientdet.config import parsers
from efficientdet.config.settings import OPTIONS, Settings
from efficientdet.errors import InputError
from efficientdet.weights.paths import export_format, resolve_model_path

LATENCY_IMAGE_SIZE = (640, 480)
_LATENCY_SETTINGS = {"compound_coef", "model", "image_size", "batch_size", "device", "precision"}


def add_arguments(parser: Parser) -> None:
    """Add the flags of `benchmark` to `parser`."""
    parser.add_project()
    parser.add_settings(
        [*DATA_SETTINGS, "num_workers", "cache", "model", "compound_coef", "backbone", "image_size", "pretrained"]
    )
    parser.add_settings(["recipe", "batch_size", "optim", "head_only", "freeze_bn", "seed", "augment", "mosaic"])
    parser.add_settings(key for key, option in OPTIONS.items() if option.group == "Hardware")
    group = parser.group("Workload")
    group.add_argument(
        "--only", choices=["step", "loader", "both"], help="Measure only this part. (default: all three)"
    )
    for flag, minimum, default, help in (
        ("--steps", 1, 6, "The number of steps to time."),
        ("--classes", 1, 3, "The number of classes, unless the dataset has more."),
        ("--boxes", 0, 2, "Boxes per image, when the training step is measured alone."),
    ):
        group.add_argument(
            flag,
            type=argument_type(parsers.integer(minimum, 100_000)),
            default=default,
            metavar="N",
            help=f"{help} (default: {default})",
        )
    parser.group("Latency").add_argument(
        "-w",
        "--weights",
        metavar="FILE",
        type=argument_type(parsers.path),
        help="Measure the inference latency of this checkpoint or export instead, by default at batch size 1.",
    )
    parser.add_switch("Latency", "--allow_pickle", "Allow a .pt2 file, although loading one can run any code.")


def run(args: argparse.Namespace) -> dict[str, Any] | None:
    """Run the benchmark that `args` describes. Return the `--json` document on rank 0, and None on other ranks."""
    values = requested_settings(args)
    if args.weights is not None:
        return _benchmark_latency(args, values)

    from efficientdet.benchmark.throughput import PARTS, Workload, benchmark, format_results

    parts = (args.only,) if args.only else tuple(PARTS)
    workload = Workload(args.steps, args.classes, args.boxes, parts, default_batch="batch_size" not in values)
    results = benchmark(Settings(**values), workload)
    if results is not None:
        log.info("%s", format_results(results))
    return results


def _benchmark_latency(args: argparse.Namespace, values: dict[str, Any]) -> dict[str, Any]:
    flags = flag_settings(args)
    if unused := sorted(flags.keys() - _LATENCY_SETTINGS) + ["only"] * bool(args.only):
        raise InputError(f"--{unused[0]} applies to the benchmark of training. Leave it out with -w.")
    if export_format(args.weights) == "pt2" and not args.allow_pickle:
        raise InputError(f"{args.weights}: loading a .pt2 program can run code. If you trust it, add --allow_pickle.")
    weights = resolve_model_path(args.weights, args.allow_pickle)

    import torch

    from efficientdet.exporters.verify import synthetic_images
    from efficientdet.inference.latency import measure_latency
    from efficientdet.inference.model_loader import ModelLoader

    loader = ModelLoader.create(values, flags)
    backend = loader.build_backend(weights, loader.load_checkpoint(weights))
    batch_size = loader.flags.batch_size if "batch_size" in flags else backend.batch_size or 1
    image = synthetic_images(LATENCY_IMAGE_SIZE)[0]
    latency = measure_latency(backend, image, args.steps, batch_size)

    conditions = {"device": str(backend.device), "threads": torch.get_num_threads(), "batch_size": batch_size}
    print(printable(f"{weights}, from a {'x'.join(map(str, LATENCY_IMAGE_SIZE))} image to its boxes."))
    print("Device: {device}. CPU threads: {threads}. Batch size: {batch_size}.".format(**conditions))
    has_nms = getattr(backend, "graph_nms", None)
    names = ["Preprocessing", "Network, with NMS" if has_nms else "Network", "Post-processing", "Total"]
    rows = [[name, f"{milliseconds:.2f}"] for name, milliseconds in zip(names, latency, strict=True)]
    print(format_table([["Stage", "Median ms per image"], *rows]))
    return {"file": str(weights), **conditions, **latency._asdict(), "images_per_second": 1000 / latency.total_ms}
