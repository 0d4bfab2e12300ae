"""Score a checkpoint, an exported .onnx model or a COCO results file with pycocotools, and say what to improve."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from efficientdet.cli.flags import DATA_SETTINGS, Parser, argument_type
from efficientdet.cli.model_flags import add_model_flags, add_running_flags, model_settings
from efficientdet.common.console import format_table, log, printable
from efficientdet.common.files import make_folder
from efficientdet.config import parsers
from efficientdet.config.settings import Settings, parse_settings
from efficientdet.errors import InputError
from efficientdet.weights.paths import model_file

if TYPE_CHECKING:
    from efficientdet.evaluation.evaluator import EvaluationRun, GroundTruth


def add_arguments(parser: Parser) -> None:
    path = argument_type(parsers.path)
    add_model_flags(
        parser, "A checkpoint, a run folder or an .onnx file. (default: best.pth of the project's newest run)",
        required=False,
    )  # fmt: skip
    parser.group("Model").add_argument(
        "--results", metavar="FILE", type=path, help="Score this COCO results file, with no model and no images."
    )
    parser.add_project()
    data = parser.group("Data")
    data.add_argument("--annotations", metavar="FILE", type=path, help="The ground truth, as one COCO JSON file.")
    data.add_argument("--split", metavar="NAME", help="train, val, test or the dataset's own name. (default: val)")
    parser.add_setting("data", "Data", "The dataset's folder. (default: the project's, else the one trained on)")
    parser.add_setting("obj_list", "Data", "The classes to score, by name. (default: all)")
    parser.add_settings(key for key in (*DATA_SETTINGS, "saved_path") if key not in ("data", "obj_list"))
    add_running_flags(parser)
    parser.group("Output").add_argument(
        "--output", metavar="DIR", type=path,
        help="Write detections.json, metrics.json and report.html there. (default: only print)",
    )  # fmt: skip
    yaed = "As in Yet-Another-EfficientDet-Pytorch"
    parser.add_switch(yaed, "--cuda", "True: a GPU if there is one. False: the CPU. (default: as --device)", None)
    parser.add_switch(yaed, "--float16", "On a GPU, as --precision fp16. (default: False)")
    parser.add_switch(yaed, "--override", "False: score the detections.json that --output holds. (default: True)", True)


def run(args: argparse.Namespace) -> dict[str, Any]:
    for first, second in (("weights", "results"), ("tile", "results"), ("annotations", "split")):
        if getattr(args, first) is not None and getattr(args, second) is not None:
            raise InputError(f"--{first} and --{second} cannot be used together. Give one of them.")
    flags, requested = model_settings(args)

    from efficientdet.evaluation.evaluator import DETECTIONS, METRICS, REPORT, score_file

    if args.results is None:
        scored = _score_model(args, flags, requested)
    else:
        scored = score_file(args.results, _truth(args, requested), for_report=args.output is not None)
    print(_summary(scored.evaluation.metrics))
    if args.output is None:
        print("\n--output DIR also writes the detections, and a report with the curves and the worst images.")
    else:
        scored.write(make_folder(args.output))
        print(f"\nWrote {printable(str(args.output / REPORT))}, with {METRICS} and {DETECTIONS} beside it.")
    return scored.evaluation.metrics


def _score_model(args: argparse.Namespace, flags: dict[str, Any], requested: dict[str, Any]) -> "EvaluationRun":
    from efficientdet.evaluation.evaluator import DETECTIONS, EvaluationRun

    weights = model_file(args.weights or _newest_run(Settings(**requested)))
    data_is_named = args.annotations is not None or requested.keys() & {"data", "project_name"}
    opened = _truth(args, requested).open(with_images=True) if data_is_named else None  # before torch's slow import

    from efficientdet.evaluation.inference_on_dataset import detection_limit, inference_on_dataset, map_classes
    from efficientdet.evaluation.metrics import evaluate
    from efficientdet.evaluation.results import read_results
    from efficientdet.inference.backends import ModelLoader
    from efficientdet.inference.pipeline import Pipeline

    request = ModelLoader.of(args.project, flags | _hardware(args))
    checkpoint = request.checkpoint(weights)
    trained_with = checkpoint.settings if checkpoint else {}
    split, classes = opened or _truth(args, _on_own_dataset(requested, trained_with, weights)).open(with_images=True)
    if args.output is not None:
        make_folder(args.output)  # a bad path is better known before the long part

    runner = request.runner(weights, checkpoint)
    pipeline = Pipeline(runner, tile=args.tile, batch_size=request.flags.batch_size, workers=request.flags.num_workers)
    pairing = map_classes(runner.spec, split, classes, bool(trained_with.get("obj_list")))
    if not args.override and args.output is not None and (args.output / DETECTIONS).is_file():
        log.info("--override False: scoring %s, without running the model.", args.output / DETECTIONS)
        results, weights = read_results(args.output / DETECTIONS, pairing.split), args.output / DETECTIONS
    else:
        log.info("Scoring %s on %s (%s images).", *map(printable, (str(weights), split.source, f"{len(split):,}")))
        results = inference_on_dataset(pipeline, pairing)
    limit = requested.get("max_detections") or detection_limit(pipeline, split)
    evaluation = evaluate(pairing.split, pairing.classes, results, limit)
    return EvaluationRun(evaluation, results, weights, split, runner.spec.white_level)


def _truth(args: argparse.Namespace, requested: dict[str, Any]) -> "GroundTruth":
    from efficientdet.evaluation.evaluator import GroundTruth

    return GroundTruth(Settings(**requested), args.annotations, args.split or "val")


def _on_own_dataset(requested: dict[str, Any], trained_with: dict[str, Any], weights: Path) -> dict[str, Any]:
    """With the dataset that the model was trained on. --data_path says that it has moved, under the same name."""
    inherited = parse_settings({key: trained_with.get(key) for key in DATA_SETTINGS}, str(weights))
    inherited.pop("cache_dir", None)
    if "data_path" in requested and "data" in inherited:
        inherited["data"] = requested["data_path"] / inherited.get("project_name", inherited["data"].name)
    return inherited | requested


def _newest_run(settings: Settings) -> Path:
    from efficientdet.training.run_folder import newest_run

    if settings.data is None and settings.project_name is None:
        raise InputError(
            "Nothing to score. Give -w FILE or --results FILE, or name a trained project with -p or --data."
        )
    if (run := newest_run(settings.runs_folder)) is None:
        raise InputError(f"{settings.runs_folder} holds no run. Give -w FILE or --results FILE, or train first.")
    return run


def _hardware(args: argparse.Namespace) -> dict[str, str]:
    """YAED's flags as ours. Its commands ask for GPU 0 as a matter of course, so a machine without one uses the CPU."""
    from efficientdet.common.device import accelerator

    device = getattr(args, "device", "auto")
    if args.cuda is False:
        device = "cpu"
    elif (args.cuda or device.isdecimal()) and accelerator() != "cuda":
        log.warning("There is no CUDA GPU here, so the CPU is used.")
        device = "cpu"
    on_cpu = device == "cpu" or accelerator() is None
    if args.float16 and on_cpu:
        log.warning("--float16 is for GPUs, so it is ignored.")
    return {"device": device} | ({"precision": "fp16"} if args.float16 and not on_cpu else {})


def _summary(metrics: dict[str, Any]) -> str:
    from efficientdet.evaluation.metrics import format_metric

    def figures(*keys: str) -> str:
        return format_table([["", *keys], ["", *(format_metric(metrics[key]) for key in keys)]])

    classes = [
        [name, f"{each['boxes']:,}", format_metric(each["AP"]), format_metric(each["AP50"])]
        for name, each in metrics["per_class"].items()
    ]
    parts = [
        figures("AP", "AP50", "AP75", "APs", "APm", "APl", "AR1", "AR10", "AR100", "ARs", "ARm", "ARl"),
        format_table([["Class", "Boxes", "AP", "AP50"], *classes]),
        "\n".join(map(printable, metrics["advice"])),
    ]
    return "".join(f"\n{part}\n" for part in parts).rstrip()
