"""Advice on what to improve first: the likely cause of the errors, and then what they cost."""

from collections.abc import Iterator
from dataclasses import replace

from efficientdet.data.index.dataset_index import Split
from efficientdet.evaluation.masked_classes import describe_masked
from efficientdet.evaluation.metrics import Evaluation, Metrics
from efficientdet.evaluation.report.diagnosis import MIN_AP50_LOSS, diagnose
from efficientdet.evaluation.report.facts import ModelFacts
from efficientdet.evaluation.report.finding import Finding
from efficientdet.evaluation.report.next_commands import (
    UNLABELED_FOLDER,
    check_command,
    fine_tune_command,
    select_command,
)

MIN_BOXES_PER_CLASS = 30  # With fewer ground-truth boxes, the AP of a class is noisy.
# The symptom of each error type, and what to try if its cause is unknown.
_ADVICE_BY_ERROR_TYPE = {
    "class": (
        "Classification errors lower mAP50 by {loss:.3f}{confusion}.",
        "Add examples that show the difference between such classes.",
    ),
    "position": ("Localization errors lower mAP50 by {loss:.3f}.", "Try a larger --image_size or --model."),
    "duplicate": ("Duplicate detections lower mAP50 by {loss:.3f}.", "Try a lower --nms_threshold."),
    "background": (
        "False positives on the background lower mAP50 by {loss:.3f}.",
        "If the report's crops show real objects, `check -w` lists them. Otherwise, train on more such backgrounds.",
    ),
    "missed": (
        "Missed objects (false negatives) lower mAP50 by {loss:.3f}.",
        "Add training examples like the missed objects in the report's crops.",
    ),
}


def advise(evaluation: Evaluation, facts: ModelFacts | None) -> list[Finding]:
    """Return advice on `evaluation`, the most important first. `facts` is None for a results file."""
    metrics = evaluation.metrics
    if metrics["AP"] is None:
        return [
            Finding("This split has no ground-truth boxes, so mAP is undefined.", "Evaluate a split that has some.")
        ]
    limit_advice = detection_limit_advice(evaluation.split, metrics["max_detections"])
    # A limit that cuts off most objects lowers mAP as any of the causes would.
    is_limited = limit_advice and evaluation.split.boxes_per_image().mean() > metrics["max_detections"]
    causes = diagnose(evaluation, facts) if facts and not is_limited else []
    if not metrics["detections"]:
        return [Finding("There are no detections at all, so mAP is 0."), *causes]
    advice = [_overview(metrics), *(Finding(text, is_note=True) for text in describe_masked(metrics["masked_classes"]))]
    if limit_advice:
        advice.append(Finding(limit_advice, is_note=not is_limited))
    symptoms = [*_find_costly_errors(evaluation, facts), *_find_weak_classes_and_sizes(metrics)]
    if causes:  # A known cause explains the symptoms, so their general remedies would only mislead.
        symptoms = [Finding(symptom.text) for symptom in symptoms]
    if facts and facts.run:
        causes = [*_with_select(causes, facts), *_suggest_unlabeled(causes, facts)]
        symptoms = _with_select(symptoms, facts)
    advice += [*causes, *symptoms]
    counts = [values["boxes"] for values in metrics["per_class"].values() if values["boxes"]]
    if num_rare := sum(count < MIN_BOXES_PER_CLASS for count in counts):
        text = (
            f"{num_rare} of {len(counts)} classes {'has' if num_rare == 1 else 'have'} fewer than "
            f"{MIN_BOXES_PER_CLASS} ground-truth boxes in this split, which is too few for a reliable mAP."
        )
        advice.append(Finding(text, is_note=True))
    return advice


def detection_limit_advice(split: Split, max_detections: int) -> str | None:
    """Return advice if an image of `split` has more objects than `max_detections`."""
    if (max_objects := split.boxes_per_image().max()) <= max_detections:
        return None
    return (
        f"One image has {max_objects:,} objects, more than the limit of {max_detections:,} detections. "
        "Raise --max_detections."
    )


def _with_select(findings: list[Finding], facts: ModelFacts) -> list[Finding]:
    """The first of the `findings` that asks for more examples also says how to choose them."""
    number = next((number for number, each in enumerate(findings) if each.needs_examples), None)
    if number is None:
        return findings
    finding = findings[number]
    remedy = f"To choose the most useful of your new images, put them all in `{UNLABELED_FOLDER}/` and run:"
    if finding.step:
        changed = [finding, Finding("", remedy, select_command(facts))]
    else:
        changed = [replace(finding, remedy=f"{finding.remedy} {remedy}", step=select_command(facts))]
    return [*findings[:number], *changed, *findings[number + 1 :]]


def _suggest_unlabeled(causes: list[Finding], facts: ModelFacts) -> Iterator[Finding]:
    """Only for a general lack of images. A model's own pseudo-labels repeat its errors on a weak class."""
    if facts.run and not facts.run.settings.unlabeled and any(each.needs_examples for each in causes):
        command = fine_tune_command(facts, unlabeled=UNLABELED_FOLDER)
        yield Finding("", f"Training can also learn from the images in `{UNLABELED_FOLDER}/` as they are:", command)


def _overview(metrics: Metrics) -> Finding:
    if (best := metrics["best_f1"]) is None:
        return Finding(
            "No detection matches the ground truth.", "Check that both refer to the same classes and images."
        )
    return Finding(
        f"The best F1 is {best['f1']:.2f}, at score threshold {best['threshold']:.2f}: "
        f"precision {best['precision']:.2f}, recall {best['recall']:.2f}.",
        is_note=True,
    )


def _find_costly_errors(evaluation: Evaluation, facts: ModelFacts | None) -> Iterator[Finding]:
    metrics = evaluation.metrics
    losses = sorted(((error["AP50_lost"], name) for name, error in metrics["errors"].items()), reverse=True)
    pairs = evaluation.confused_pairs(1)
    confusion = f" (most often, “{pairs[0][0]}” is predicted as “{pairs[0][1]}”)" if pairs else ""
    for loss, error_type in losses[:2]:
        if loss >= max(MIN_AP50_LOSS, losses[0][0] / 3):
            symptom, remedy = _ADVICE_BY_ERROR_TYPE[error_type]
            symptom = symptom.format(loss=loss, confusion=confusion)
            if error_type == "background" and facts:
                remedy = "Train on more such backgrounds. But if the report's crops show real objects, list those:"
                yield Finding(symptom, remedy, check_command(facts))
            else:
                yield Finding(symptom, remedy, needs_examples=error_type in ("class", "missed"))
    if metrics["AP50"] - metrics["AP75"] > max(0.1, losses[0][0]):
        yield Finding(
            f"Localization is imprecise: mAP50 is {metrics['AP50']:.3f}, but mAP75 is {metrics['AP75']:.3f}.",
            "If exact boxes matter, try a larger --image_size or --model.",
        )


def _find_weak_classes_and_sizes(metrics: Metrics) -> Iterator[Finding]:
    classes = {name: values for name, values in metrics["per_class"].items() if values["boxes"]}
    frequent = {name: values for name, values in classes.items() if values["boxes"] >= MIN_BOXES_PER_CLASS / 3}
    name, weakest = min((frequent or classes).items(), key=lambda item: (item[1]["AP"], -item[1]["boxes"]))
    if weakest["AP"] < 0.75 * metrics["AP"]:
        yield Finding(
            f"The class “{name}” is weak: its mAP50-95 is {weakest['AP']:.3f}, compared with {metrics['AP']:.3f} "
            "overall.",
            "Add examples of it.",
            needs_examples=True,
        )
    ap_larger = max(metrics["APm"] or 0, metrics["APl"] or 0)
    if metrics["APs"] is not None and metrics["APs"] < ap_larger / 2:
        yield Finding(
            f"Small objects reach mAP50-95 {metrics['APs']:.3f}, compared with {ap_larger:.3f} for larger ones.",
            "Try a larger --image_size, or --tile if the images are much larger than the model's input size.",
        )
