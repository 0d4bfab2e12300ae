"""Measure the throughput of training and of its data loader, or with -w the latency of a trained model.

No dataset or download is needed.
"""

import argparse
from typing import Any

from efficientdet.cli.flags import Parser, as_keywords
from efficientdet.commands.benchmark import FLAGS, LATENCY_IMAGE_SIZE, benchmark_latency, benchmark_training
from efficientdet.common.console import format_table, printable


def add_arguments(parser: Parser) -> None:
    """Add the flags of `benchmark` to `parser`."""
    parser.add_flags(FLAGS)


def run(args: argparse.Namespace) -> dict[str, Any] | None:
    """Run the benchmark that `args` describes. Return the `--json` document on rank 0, and None on other ranks."""
    if args.weights is not None:
        return _run_latency(args)
    results = benchmark_training(**as_keywords(args, FLAGS))

    from efficientdet.benchmark.throughput import format_results

    if results is not None:
        print(format_results(results))
    return results


def _run_latency(args: argparse.Namespace) -> dict[str, Any]:
    results, has_nms = benchmark_latency(**as_keywords(args, FLAGS))
    print(printable(f"{results['file']}, from a {'x'.join(map(str, LATENCY_IMAGE_SIZE))} image to its boxes."))
    print("Device: {device}. CPU threads: {threads}. Batch size: {batch_size}.".format(**results))
    stages = {
        "Preprocessing": "preprocess_ms",
        "Network, with NMS" if has_nms else "Network": "network_ms",
        "Post-processing": "postprocess_ms",
        "Total": "total_ms",
    }
    rows = [[name, f"{results[key]:.2f}"] for name, key in stages.items()]
    print(format_table([["Stage", "Median ms per image"], *rows]))
    return results
