"""What `efficientdet compare` does: score several models on one split, and tell which differences are real."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from efficientdet.common.console import format_list, format_table, log, printable
from efficientdet.config.model_paths import export_format
from efficientdet.config.settings import DEFAULTS, Settings
from efficientdet.errors import InputError
from efficientdet.evaluation import bootstrap, caveats
from efficientdet.evaluation.evaluator import Evaluator, Predictions
from efficientdet.evaluation.fast_coco_eval import accumulate, match
from efficientdet.evaluation.metrics import format_metric
from efficientdet.evaluation.report.advice import detection_limit_advice
from efficientdet.evaluation.stored_dataset import READ_OPTIONS

Comparison = dict[str, Any]  # what `compare --json` prints

NOTE = (
    "The intervals cover the choice of images, not the training seed. Two runs that differ only in --seed can differ "
    "by more."
)
MAX_CLASSES_PRINTED = 30
_MAX_SETTING_LENGTH = 48
_VERDICTS = {
    "better": "{model} is better than {baseline}.",
    "worse": "{model} is worse than {baseline}.",
    "same": "{model} and {baseline} score exactly the same.",
    "unclear": "These images cannot tell {model} from {baseline}: the difference may be chance.",
    "too_few_images": f"{{model}} cannot be told from {{baseline}} with under {bootstrap.MIN_IMAGES} labeled images.",
}


def is_results_file(path: Path) -> bool:
    """Return whether `path` names a COCO results file, and not a model."""
    return path.suffix.lower() == ".json"


def predict_all(
    evaluator: Evaluator, paths: Sequence[Path], flags: dict[str, Any], tta: bool = False
) -> list[tuple[Predictions, dict[str, Any] | None]]:
    """Get the detections and the settings of each model or results file, all on the same ground truth.

    Args:
        evaluator: Names the ground truth. What it leaves open comes from the first checkpoint.
        paths: Checkpoints, exported models and results files.
        flags: The settings that were given as flags.
        tta: Whether every model uses test-time augmentation.
    """
    collected: dict[int, tuple[Predictions, dict[str, Any] | None]] = {}
    # Only a checkpoint can supply the dataset and the class_map, so the checkpoints come first.
    for number, path in sorted(
        enumerate(paths), key=lambda item: (is_results_file(item[1]), bool(export_format(item[1])))
    ):
        if is_results_file(path):
            collected[number] = replace(evaluator.read_file(path), text=None), None
            continue
        predictions = evaluator.run_model(path, flags, tta=tta)
        assert predictions.model is not None
        if not collected:
            # What is left open here, the next checkpoint would fill in, and get other ground truth.
            defaults = {key: getattr(DEFAULTS, key) for key in READ_OPTIONS}
            values: dict[str, Any] = {"class_map": {}} | defaults | predictions.values
            history = predictions.model.split_history(Settings(**values))
            evaluator = replace(evaluator, values=values, strict_class_map=False, history=history)
        collected[number] = replace(predictions, model=None), predictions.model.describe()  # This frees the weights.
    return [collected[number] for number in range(len(paths))]


def compare(models: Sequence[Predictions], settings: Sequence[dict[str, Any] | None]) -> Comparison:
    """Score the `models`, and compare each with the first one in a paired bootstrap over the images.

    Args:
        models: The detections of each model, on the same split.
        settings: The settings of each model, or None if they are unknown.
    """
    models = _on_same_images(models)
    split = models[0].split
    labels = _shared_labels(models)
    names = [models[0].classes[label] for label in labels[0]]
    is_counted = ~split.crowd & np.isin(split.labels, labels[0])
    pairs = np.unique(np.stack([split.labels, split.box_image_indices()])[:, is_counted], axis=1)
    images_per_class = np.bincount(pairs[0])[labels[0]].tolist()
    num_images = len(np.unique(pairs[1]))

    counts = bootstrap.draw_resamples(split)
    max_detections = max(model.max_detections for model in models)
    if advice := detection_limit_advice(split, min(model.max_detections for model in models)):
        log.warning("%s Until then, the limit can hide a difference.", advice)
    scores = []  # for each model, (C, 1 + S): the AP of each class on the whole split, and then in each resample
    entries = []
    for number, (model, own_labels) in enumerate(zip(models, labels, strict=True)):
        matches = match(model.split, len(model.classes), model.results, max_detections)
        precision = accumulate(matches).precision[:, :, own_labels, 0]
        resampled = bootstrap.resampled_aps(model.split, matches, counts)[own_labels]
        scores.append(np.column_stack([precision.mean(axis=(0, 1)), resampled]))
        own, baseline = bootstrap.mean_over_classes(scores[-1]), bootstrap.mean_over_classes(scores[0])
        per_class = zip(names, scores[-1], scores[0], images_per_class, strict=True)
        entries.append(
            {
                "name": _letter(number),
                "path": str(model.source),
                **_summarize(own, baseline if number else None, num_images),
                "AP50": float(precision[0].mean()),
                "caveat": model.leak,
                "per_class": {name: _summarize(a, b if number else None, count) for name, a, b, count in per_class},
            }
        )
    note = NOTE + bootstrap.rare_class_caveat(images_per_class)
    return {
        "split": split.source,
        "images": len(split),
        "max_detections": max_detections,
        "resamples": counts.shape[1],
        "models": entries,
        "settings": _differing_settings(settings),
        "note": caveats.join_sentences(note, caveats.describe_dependent_images(split)),
    }


def format_comparison(comparison: Comparison) -> str:
    """Return `comparison` as the text that `compare` prints: the verdicts, and then their evidence."""
    baseline, *others = models = comparison["models"]
    rows = [["Model", "mAP50", "mAP50-95", "95% interval", "Difference from A, with its 95% interval"]]
    for each in models:
        interval = "{:.3f} to {:.3f}".format(*each["AP_interval"]) if each["AP_interval"] else "-"
        scores = (format_metric(each[key]) for key in ("AP50", "AP"))
        rows.append([f"{each['name']}  {each['path']}", *scores, interval, _format_difference(each).rstrip(" *")])
    verdicts = [_VERDICTS[each["verdict"]].format(model=each["name"], baseline=baseline["name"]) for each in others]
    leaks = [f"{each['name']}: {each['caveat']}" for each in models if each["caveat"]]
    return "\n\n".join(
        [
            "\n".join([*verdicts, *leaks]),
            format_table(rows),
            printable(f"Scored on {comparison['split']} ({comparison['images']:,} images). {comparison['note']}"),
            _format_classes(baseline, others),
            _format_settings(comparison),
        ]
    )


def _on_same_images(models: Sequence[Predictions]) -> list[Predictions]:
    """A model's split lacks the images that cannot be read, and each run may have held out other images."""
    shared = set.intersection(*(set(model.split.ids.tolist()) for model in models))
    if not shared:
        raise InputError(
            "These models were validated on different images, and each may have been trained on those of another. "
            "Give --data a dataset with a validation split of its own."
        )
    reduced = []
    for model in models:
        keep = np.array([image_id in shared for image_id in model.split.ids.tolist()])
        if not keep.all():
            log.info(
                "%s",
                printable(
                    f"{model.source}: {(~keep).sum():,} images are left out, which another model cannot be scored on."
                ),
            )
        reduced.append(model.subset(keep))
    return reduced


def _shared_labels(models: Sequence[Predictions]) -> list[list[int]]:
    """For each model, its labels of the classes that have boxes and that no model's obj_list has left out."""
    labels_by_id = [
        {model.split.category_ids[label]: label for label in np.flatnonzero(model.split.class_counts()).tolist()}
        for model in models
    ]
    shared = [category_id for category_id in labels_by_id[0] if all(category_id in each for each in labels_by_id)]
    if not shared:
        raise InputError("These models have no class in common that this split has boxes of. Evaluate each with eval.")
    left_out = {
        model.classes[label]: None
        for model, labels in zip(models, labels_by_id, strict=True)
        for category_id, label in labels.items()
        if not all(category_id in each for each in labels_by_id)
    }
    if left_out:
        log.info("These classes are not compared, because not every model has them: %s.", format_list(left_out))
    return [[labels[category_id] for category_id in shared] for labels in labels_by_id]


def _summarize(own: np.ndarray, baseline: np.ndarray | None, num_images: int) -> dict[str, Any]:
    """`own` and `baseline` hold an AP on the whole split, and then in each resample."""
    summary = {"AP": float(own[0]), "AP_interval": bootstrap.confidence_interval(float(own[0]), own[1:], num_images)}
    if baseline is None:
        return summary | dict.fromkeys(("difference", "difference_interval", "verdict"))
    difference = float(own[0] - baseline[0])
    interval = bootstrap.confidence_interval(difference, (own - baseline)[1:], num_images, lowest=-1.0)
    if interval is None:
        verdict = "too_few_images"
    elif interval[0] > 0 or interval[1] < 0:
        verdict = "better" if difference > 0 else "worse"
    else:
        verdict = "unclear" if any(interval) else "same"
    return summary | {"difference": difference, "difference_interval": interval, "verdict": verdict}


def _differing_settings(settings: Sequence[dict[str, Any] | None]) -> dict[str, list[Any]]:
    """Each setting is compared only between the models that store it. An export, for example, has no `lr`."""
    known = [each or {} for each in settings]
    keys = dict.fromkeys(key for each in known for key in each)
    differing = [key for key in keys if len({repr(each[key]) for each in known if key in each}) > 1]
    return {key: [each.get(key) for each in known] for key in differing}


def _letter(number: int) -> str:
    return chr(ord("A") + number % 26) + (str(number // 26) if number >= 26 else "")


def _format_difference(entry: dict[str, Any]) -> str:
    if entry["difference"] is None:
        return ""
    interval = " ({:+.3f} to {:+.3f})".format(*entry["difference_interval"]) if entry["difference_interval"] else ""
    return f"{entry['difference']:+.3f}{interval} {'*' if entry['verdict'] in ('better', 'worse') else ' '}"


def _format_classes(baseline: dict[str, Any], others: Sequence[dict[str, Any]]) -> str:
    names = list(baseline["per_class"])
    notes = ["* The interval excludes 0. By chance, that happens for about 1 in 20 classes that do not differ."]
    if len(names) > MAX_CLASSES_PRINTED:
        notes.append(f"These are the {MAX_CLASSES_PRINTED} largest differences of {len(names):,}. --json has all.")
        names.sort(key=lambda name: -max(abs(each["per_class"][name]["difference"]) for each in others))
    rows = [["mAP50-95", "A", *(title for each in others for title in (each["name"], f"{each['name']} - A"))]]
    for name in names[:MAX_CLASSES_PRINTED]:
        entries = [each["per_class"][name] for each in others]
        cells = (cell for entry in entries for cell in (format_metric(entry["AP"]), _format_difference(entry)))
        rows.append([name, format_metric(baseline["per_class"][name]["AP"]), *cells])
    return "\n".join([format_table(rows), *notes])


def _format_settings(comparison: Comparison) -> str:
    def shorten(value: object) -> str:
        if isinstance(value, list) and value and all(isinstance(item, str) for item in value):
            value = ", ".join(value)
        text = "-" if value is None else str(value)
        return text if len(text) <= _MAX_SETTING_LENGTH else "..." + text[3 - _MAX_SETTING_LENGTH :]

    if not comparison["settings"]:
        return "No stored setting differs. A results file stores none, and an export only those of the model."
    header = ["Settings that differ", *(each["name"] for each in comparison["models"])]
    return format_table([header, *([key, *map(shorten, values)] for key, values in comparison["settings"].items())])
