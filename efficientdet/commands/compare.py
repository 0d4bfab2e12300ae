"""`efficientdet.compare`, the function of the command `compare`."""

from collections.abc import Iterable
from dataclasses import dataclass
from os import PathLike
from typing import Any

from efficientdet.commands import flags
from efficientdet.commands.arguments import parse_arguments
from efficientdet.commands.result import Result
from efficientdet.config.model_paths import resolve_model_path
from efficientdet.config.parsers import parse_value
from efficientdet.config.settings import SIZE_KEYS
from efficientdet.errors import InputError

FLAGS = [
    flags.setting("image_size", help="The input size of every checkpoint. (default: each one's own)"),
    flags.setting(
        "max_detections", help="The most detections per image, or per tile. (default: each model's own, else 100)"
    ),
    flags.setting("nms_threshold", help="The IoU threshold of NMS for every model. (default: each one's own)"),
    *(flag for flag in flags.MODEL_FLAGS if flag.name in SIZE_KEYS),
    *flags.GROUND_TRUTH_FLAGS,
    *flags.INFERENCE_FLAGS,
    flags.TTA_FLAG,
]


@dataclass(frozen=True, repr=False, eq=False)
class ComparisonResult(Result):
    """The result of `compare`. `to_dict()` also has the intervals and the classes.

    Attributes:
        aps: The mAP50-95 of each model.
        verdicts: For each model after the first: better, worse, same, unclear or too_few_images.
    """

    aps: list[float]
    verdicts: list[str]

    def __repr__(self) -> str:
        others = (f"{each['name']} {each['AP']:.3f} ({each['verdict']})" for each in self._document["models"][1:])
        return f"<ComparisonResult: mAP50-95 of A {self.aps[0]:.3f}, {', '.join(others)}>"


def compare(models: Iterable[str | PathLike[str]], *, split: str | None = None, **keywords: Any) -> ComparisonResult:
    """Score several models on one split, and tell whether each one's mAP really differs from that of the first.

    Args:
        models: Two or more run folders, checkpoints, exported models or COCO results files. The first is the baseline.
        split: "train", "val", "test" or the dataset's own name for a split. The default is "val".
        **keywords: Any other flag of `efficientdet compare`, such as `data`, `project`, `tile` or `device`.
            Without a dataset, they are scored on the one that the first checkpoint was trained on.
    """
    given = list(models) if isinstance(models, Iterable) and not isinstance(models, str) else [models]
    if len(given) < 2:
        raise InputError("compare needs at least two models or results files. To score one, use eval.")
    args = parse_arguments(FLAGS, keywords, split=split)
    args.refuse_together("annotations", "split")
    paths = [resolve_model_path(parse_value("A model", model, flags.path)) for model in given]

    from efficientdet.evaluation import comparison
    from efficientdet.evaluation.evaluator import Evaluator

    evaluator = Evaluator(args.values, args.annotations, args.split or "val")
    predictions = comparison.predict_all(evaluator, paths, args.flags, bool(args.tta))
    document = comparison.compare(*zip(*predictions, strict=True))
    entries = document["models"]
    return ComparisonResult(document, [each["AP"] for each in entries], [each["verdict"] for each in entries[1:]])
