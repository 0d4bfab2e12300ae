"""`efficientdet.evaluate`, the function of the command `eval`."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from efficientdet.commands import flags
from efficientdet.commands.arguments import Arguments, parse_arguments
from efficientdet.commands.result import Result
from efficientdet.config import parsers
from efficientdet.config.model_paths import resolve_model_path
from efficientdet.config.settings import Settings
from efficientdet.errors import InputError
from efficientdet.training.run.run_folder import newest_run

FLAGS = [
    flags.weights_flag(
        "A checkpoint, a run folder or an exported model. (default: best.pth of the project's newest run)"
    ),
    *flags.MODEL_FLAGS,
    flags.Flag(
        "results", "Model", flags.path, "FILE", "Evaluate this COCO results file. It needs no model and no images."
    ),
    *flags.GROUND_TRUTH_FLAGS,
    flags.setting("saved_path"),
    *flags.INFERENCE_FLAGS,
    flags.TTA_FLAG,
    flags.Flag(
        "output",
        "Output",
        flags.path,
        "DIR",
        "Write detections.json, metrics.json and report.html to this folder. (default: only print)",
    ),
]


@dataclass(frozen=True, repr=False, eq=False)
class EvaluationResult(Result):
    """The result of `evaluate`. `to_dict()` has every metric.

    Attributes:
        ap: mAP50-95, or None if the split has no boxes.
        ap50: mAP50.
        advice: What to improve, the most important first.
        report: report.html, if `output` was given.
    """

    ap: float | None
    ap50: float | None
    advice: list[str]
    report: Path | None

    def __repr__(self) -> str:
        scores = "no boxes" if self.ap is None else f"mAP50-95 {self.ap:.3f}, mAP50 {self.ap50:.3f}"
        return f"<EvaluationResult: {scores} on {self._document['images']:,} images>"


def evaluate(
    weights: str | os.PathLike[str] | None = None,
    *,
    results: str | os.PathLike[str] | None = None,
    split: str | None = None,
    output: str | os.PathLike[str] | None = None,
    reuse_detections: bool = False,
    **keywords: Any,
) -> EvaluationResult:
    """Compute the mAP, precision and recall of a model or a results file, with advice on its errors.

    Args:
        weights: A checkpoint, a run folder or an exported model. The default is the project's newest run.
        results: A COCO results file to score instead of a model.
        split: "train", "val", "test" or the dataset's own name for a split. The default is "val".
        output: A folder for detections.json, metrics.json and report.html. By default, nothing is written.
        reuse_detections: If `output` has a detections.json, score that instead of running the model again.
        **keywords: Any other flag of `efficientdet eval`, such as `data`, `project`, `tile`, `tta` or `device`.
            Without a dataset, the model is scored on the one that it was trained on.
    """
    reuse_detections = parsers.parse_value("reuse_detections", reuse_detections, parsers.boolean)
    args = prepare_arguments({"weights": weights, "results": results, "split": split, "output": output, **keywords})

    from efficientdet.evaluation.evaluator import REPORT, Evaluator

    evaluator = Evaluator(args.values, args.annotations, args.split or "val", args.output)
    if args.results is None:
        run = evaluator.evaluate_model(args.weights, args.flags, tta=bool(args.tta), reuse_detections=reuse_detections)
    else:
        run = evaluator.evaluate_file(args.results)
    if args.output is not None:
        run.write(args.output)
    metrics = run.evaluation.metrics
    report = None if args.output is None else args.output / REPORT
    return EvaluationResult(metrics, metrics["AP"], metrics["AP50"], metrics["advice"], report)


def prepare_arguments(keywords: dict[str, Any]) -> Arguments:
    """Parse the `keywords` of `evaluate`, find the model, and check the paths of the ground truth."""
    from efficientdet.data.index.build import require_data

    args = parse_arguments(FLAGS, keywords)
    for name in ("weights", "tile", "tta"):
        args.refuse_together(name, "results")
    args.refuse_together("annotations", "split")
    settings = Settings(**args.values)
    if args.results is None:
        args.weights = resolve_model_path(args.weights or _newest_run(settings))
    if args.annotations is None and settings.has_dataset:
        require_data(settings)
    if args.annotations is not None and not os.path.isfile(args.annotations):  # noqa: PTH113
        raise InputError(f"{args.annotations}: there is no such file. Name a COCO JSON file of annotations.")
    return args


def _newest_run(settings: Settings) -> Path:
    if not settings.has_dataset:
        raise InputError(
            "Nothing to evaluate. Give -w FILE or --results FILE, or name a trained project with -p or --data."
        )
    folder = newest_run(settings.runs_folder)
    if folder is None:
        raise InputError(f"{settings.runs_folder} holds no run. Give -w FILE or --results FILE, or train first.")
    return folder
