"""The section of the report in which the user accepts or keeps each suspect. review.js makes its buttons work."""

import json
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from efficientdet.common import html
from efficientdet.common.console import format_count
from efficientdet.data.index.array_store import digest
from efficientdet.data.index.dataset_index import DatasetIndex, Split
from efficientdet.data.index.fixes_file import ACCEPT, KEEP, MISPLACED, MISSING, SPURIOUS, WRONG_CLASS, Fix
from efficientdet.dataset_check.decisions import as_fix
from efficientdet.dataset_check.suspects import LIKELY_SCORE, Suspect, count_suspects
from efficientdet.evaluation.report.crops import (
    CONTEXT_COLOR,
    CROP_SIZE,
    DETECTION_COLOR,
    TRUTH_COLOR,
    Crop,
    crop_figures,
)

SUSPECTS_SHOWN = (120, 500)  # The page shows every likely error, within these limits.
_ACTIONS = {WRONG_CLASS: "relabel", MISPLACED: "move box", SPURIOUS: "delete box", MISSING: "add box"}
_SHORTCUTS = {"A": "accept", "K": "keep", "← →": "select", "U": "undo", "S": "save"}
_COLORS = {"The label": TRUTH_COLOR, "The model's suggestion": DETECTION_COLOR, "Other labels": CONTEXT_COLOR}


def review_script() -> str:
    """Return the script that a page with `review_section` needs."""
    return _read_resource("review.js")


def review_section(suspects: Sequence[Suspect], index: DatasetIndex) -> html.Html:
    """Return the first `suspects` of `index` as crops with buttons. The saved file keeps the fixes of `index` too."""
    num_likely = sum(each.is_likely for each in suspects)
    shown = suspects[: np.clip(num_likely, *SUSPECTS_SHOWN)]
    fixes = [as_fix(each.error, index.splits[each.split], index) for each in shown]
    cards = list(map(_card, _figures(shown, index), fixes))
    likely, others = cards[:num_likely], cards[num_likely:]
    more = [f" These are the first {len(shown)}, and ", html.tag("code", "--json"), " lists all."]
    return html.section(
        "Suspected label errors",
        html.paragraph(count_suspects(suspects), *(more if len(shown) < len(suspects) else ())),
        html.tag(
            "div",
            html.tag("style", html.Html(_read_resource("review.css"))),
            _instructions(),
            _earlier_decisions(index.fixes),
            html.legend(_COLORS) if shown else "",
            html.gallery(likely, CROP_SIZE - 10),
            html.tag("h3", f"Less likely: a score below {LIKELY_SCORE}") if others else "",
            html.gallery(others, CROP_SIZE - 10),
            _bar(),
            id="review",
            # A report that is written again with the same content still has its decisions.
            **{"data-report": digest([str(each.root) for each in index.splits.values()], index.fixes, fixes)},
        ),
    )


def _instructions() -> html.Html:
    return html.paragraph(
        html.tag("b", "Accept"),
        " follows the model's suggestion, and ",
        html.tag("b", "Keep"),
        " leaves the labels as they are. Then save the decisions, and add ",
        html.tag("code", "--fixes fixes.json"),
        " to train, eval and check, or ",
        html.tag("code", "fixes: fixes.json"),
        " to the project file. The dataset is not modified.",
    )


def _figures(suspects: Sequence[Suspect], index: DatasetIndex) -> list[html.Html]:
    figures: dict[int, html.Html] = {}
    for name, split in index.splits.items():
        crops = {}
        for rank, each in enumerate(suspects, 1):
            if each.split == name:
                error = each.error
                title = f"{rank}. {each.title}, {error.score:.2f}."
                crops[rank] = Crop(error.image_index, error.box, error.suggested_box, title, each.describe())
        read_image = partial(_read_image, index, split)
        figures.update(zip(crops, crop_figures(split, list(crops.values()), read_image), strict=True))
    return [figures[rank] for rank in sorted(figures)]


def _read_image(index: DatasetIndex, split: Split, image: int) -> tuple[str, np.ndarray]:
    return split.file_name(image), split.read(image, index.levels)


def _card(figure: html.Html, fix: Fix) -> html.Html:
    accept = html.tag("button", f"Accept: {_ACTIONS[fix.kind]}", value=ACCEPT)
    buttons = html.tag("div", accept, html.tag("button", "Keep", value=KEEP))
    return html.tag("div", figure, buttons, class_="suspect", **_data_attribute(fix))


def _earlier_decisions(fixes: Sequence[Fix]) -> str:
    if not fixes:
        return ""
    withdraw = html.tag("button", "Withdraw", value="withdraw")
    items = (
        html.tag("li", withdraw, " ", html.tag("span", f"{fix.file}: {fix.describe()}"), **_data_attribute(fix))
        for fix in fixes
    )
    title = f"{format_count(len(fixes), 'earlier decision')}, which the saved file includes"
    return html.details(title, html.tag("ul", *items))


def _bar() -> html.Html:
    shortcuts = (part for key, action in _SHORTCUTS.items() for part in (html.tag("kbd", key), f" {action}\u2003"))
    no_storage = "This browser does not store the decisions. Save them before you leave or reload the page."
    return html.tag(
        "div",
        html.tag("button", "Save fixes.json", id="review-save"),
        html.tag("button", "Undo", id="review-undo"),
        html.tag("span", "The buttons need JavaScript.", id="review-status", role="status"),
        html.tag("small", *shortcuts),
        html.tag("span", no_storage, id="review-no-storage", hidden=""),
        class_="review-bar",
    )


def _data_attribute(fix: Fix) -> dict[str, str]:
    return {"data-fix": json.dumps(fix.to_json())}


def _read_resource(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="utf-8")
