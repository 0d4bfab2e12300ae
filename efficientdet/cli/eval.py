"""Compute mAP, precision and recall of a checkpoint, an export or a COCO results file, and advise on errors."""

import argparse
from typing import Any

from efficientdet.cli.flags import Parser, as_keywords
from efficientdet.commands.eval import FLAGS, evaluate, prepare_arguments
from efficientdet.common.console import format_table, log, printable

COCO_METRICS = ("AP", "AP50", "AP75", "APs", "APm", "APl", "AR1", "AR10", "AR100", "ARs", "ARm", "ARl")


def add_arguments(parser: Parser) -> None:
    """Add the flags of `eval` to `parser`."""
    parser.add_flags(FLAGS)
    yaed = "As in Yet-Another-EfficientDet-Pytorch"
    parser.add_switch(yaed, "--cuda", "True: a GPU if there is one. False: the CPU. (default: follow --device)", None)
    parser.add_switch(yaed, "--float16", "The same as --precision fp16, but only on a GPU. (default: False)")
    parser.add_switch(yaed, "--override", "False: evaluate the detections.json in --output. (default: True)", True)


def run(args: argparse.Namespace) -> dict[str, Any]:
    """Evaluate as `args` says, print the tables, and return the content of metrics.json."""
    keywords = as_keywords(args, FLAGS)
    device = keywords.get("device", "auto")
    if args.results is None and (args.cuda is not None or args.float16 or device.isdecimal()):
        prepare_arguments(keywords)  # This reports a typo before the search for a GPU imports torch.
        keywords |= _yaed_hardware(device, args.cuda, args.float16)
    result = evaluate(**keywords, reuse_detections=not args.override)
    metrics = result.to_dict()
    _print_metrics(metrics)
    if result.report is None:
        print("\n--output DIR also writes the detections, and a report with the curves and the worst images.")
    else:
        print(f"\nWrote {printable(str(result.report))}, with metrics.json and detections.json beside it.")
    return metrics


def _yaed_hardware(device: str, cuda: bool | None, float16: bool) -> dict[str, str]:
    """Translate YAED's flags to settings. Its commands always ask for GPU 0, so fall back to the CPU without one."""
    from efficientdet.common.device import accelerator

    if cuda is False:
        device = "cpu"
    elif (cuda or device.isdecimal()) and accelerator() != "cuda":
        log.warning("There is no CUDA GPU here, so the CPU is used.")
        device = "cpu"
    on_cpu = device == "cpu" or accelerator() is None
    if float16 and on_cpu:
        log.warning("--float16 needs a GPU, so it is ignored.")
    return {"device": device} | ({"precision": "fp16"} if float16 and not on_cpu else {})


def _print_metrics(metrics: dict[str, Any]) -> None:
    from efficientdet.evaluation.metrics import class_table, describe_map, format_metric

    print(
        "\nCOCO metrics (AP is mAP50-95, and AP50 is mAP50):",
        format_table([["", *COCO_METRICS], ["", *(format_metric(metrics[key]) for key in COCO_METRICS)]]),
        describe_map(metrics),
        "",
        format_table(class_table(metrics)),
        f"Precision and recall are at IoU 0.5 and score threshold {metrics['confusion']['threshold']:.2f}.",
        "",
        *map(printable, metrics["advice"]),
        sep="\n",
    )
