"""`select`, the function of the command `select`."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

from efficientdet.commands import flags
from efficientdet.commands.arguments import parse_arguments
from efficientdet.commands.result import Result
from efficientdet.common.console import format_count, log
from efficientdet.common.files import make_folder
from efficientdet.config import parsers
from efficientdet.config.model_paths import resolve_model_path
from efficientdet.config.parsers import parse_value
from efficientdet.config.settings import Settings
from efficientdet.errors import InputError, require_extra
from efficientdet.runtime.thresholds import parse_thresholds, resolve_thresholds

MAX_COUNT = 10_000

FLAGS = [
    flags.weights_flag("A checkpoint, a run folder or an exported .onnx or .tflite file.", required=True),
    *flags.MODEL_FLAGS,
    *flags.INFERENCE_FLAGS,
    flags.project_flag(),
    flags.setting("data", help="The labeled images. Repeat the flag for several sources. (default: the model's)"),
    flags.setting("class_map", help="Rename, merge or drop classes of the labeled images. (default: the checkpoint's)"),
    *flags.DATASET_FLAGS,
    flags.Flag("count", "Output", parsers.integer(1, MAX_COUNT), "N", "How many images to choose. (default: 100)", 100),
    flags.Flag(
        "output", "Output", flags.path, "DIR", "The folder for the results. (default: selected)", Path("selected")
    ),
    flags.Flag(
        "threshold",
        "Output",
        parse_thresholds,
        "T",
        "The score threshold of the written labels, as for predict. The choice ignores it. (default: the model's)",
        aliases=("conf",),
    ),
]


@dataclass(frozen=True, repr=False, eq=False)
class SelectionResult(Result):
    """The result of `select`.

    Attributes:
        selected: The `file`, `score` and `reason` of each image, the best first.
        dataset: The folder of the pre-labeled images.
    """

    selected: list[dict[str, Any]]
    dataset: Path

    def __repr__(self) -> str:
        return f"<SelectionResult: {len(self.selected):,} of {format_count(self._document['candidates'], 'image')}>"


def select(
    weights: str | PathLike[str],
    sources: str | PathLike[str] | Iterable[str | PathLike[str]],
    *,
    count: int = 100,
    output: str | PathLike[str] = "selected",
    **keywords: Any,
) -> SelectionResult:
    """Choose the images or video frames that are most worth labeling, and write them pre-labeled.

    Args:
        weights: A checkpoint, a run folder or an export.
        sources: Images, videos, folders or glob patterns.
        count: How many to choose.
        output: The folder for the results.
        **keywords: Any other flag of `efficientdet select`.
    """
    from efficientdet.data.index.build import require_data

    args = parse_arguments(FLAGS, keywords, weights=weights, count=count, output=output)
    model_path = resolve_model_path(args.weights)
    paths = _parse_sources(sources)
    settings = Settings(**args.values)
    if settings.has_dataset:
        require_data(settings)
    make_folder(args.output)

    import numpy as np

    from efficientdet.data.unlabeled import find_unlabeled
    from efficientdet.evaluation.trained_model import TrainedModel
    from efficientdet.inference.predict.sources import earlier_results
    from efficientdet.selection.labeled import describe_labeled, find_labeled_copies, load_labeled
    from efficientdet.selection.output import CONTACT_SHEET, write_selection
    from efficientdet.selection.reasons import explain
    from efficientdet.selection.scan import scan

    model = TrainedModel(model_path, args.values, args.flags)
    threshold = resolve_thresholds(model.spec.runtime, args.threshold).by_label(model.spec.classes)
    index, history = load_labeled(model, args.values)
    unlabeled = find_unlabeled(paths, model.spec.levels, settings.cache_dir, earlier_results(args.output))
    images = np.flatnonzero(~find_labeled_copies(unlabeled, index, history))
    if not len(images):
        raise InputError("Every image is a copy or a near-copy of a labeled one. Give images that have no labels yet.")
    if len(images) < args.count:
        log.warning("--count is %d, but there are only %d to choose from.", args.count, len(images))
    labeled = describe_labeled(index, model.pipeline)
    choices = scan(model.pipeline, unlabeled.split, images, labeled, args.count)
    if not choices:
        raise InputError("None of the sources could be read. The warnings above say why.")

    chosen = {
        each.candidate.image: {
            "score": round(each.gain / (choices[0].gain or 1), 4),
            "reason": explain(each, model.spec.classes, labeled.class_counts),
        }
        for each in choices
    }
    pipeline = replace(model.pipeline, threshold=threshold, agnostic_nms=model.spec.agnostic_nms)
    selected, dataset = write_selection(pipeline, unlabeled, chosen, args.output)
    document = {
        "selected": selected,
        "candidates": len(images),
        "labeled_copies": len(unlabeled) - len(images),
        "duplicates": unlabeled.num_thinned,
        "unreadable": list(unlabeled.unreadable),
        "dataset": str(dataset),
        "contact_sheet": str(args.output / CONTACT_SHEET),
    }
    return SelectionResult(document, selected, dataset)


def _parse_sources(sources: object) -> list[Path]:
    from efficientdet.data.media import is_video, require_source

    items = sources if isinstance(sources, Iterable) and not isinstance(sources, str | bytes) else [sources]
    paths = [parse_value("A source", item, flags.path) for item in items]
    if not paths:
        raise InputError("No source is given. Give images, videos, folders of them, or a pattern such as '*.jpg'.")
    for path in paths:
        require_source(path)
    if any(map(is_video, paths)):
        require_extra("video", "Video", "av")
    return paths
