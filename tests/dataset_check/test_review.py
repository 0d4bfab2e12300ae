"""Deciding on suspects in the report, in a real Chromium, and what the saved file then does."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

from efficientdet.common import html
from efficientdet.dataset_check.decisions import undecided
from efficientdet.dataset_check.label_errors import LabelError
from efficientdet.dataset_check.review import review_script, review_section
from efficientdet.dataset_check.suspects import Suspect, count_suspects
from tests.browser import CHROMIUM_FLAGS, find_chromium
from tests.data import exports as x
from tests.data.test_fixes import A, B, C, objects, pets, write_pets
from tests.evaluation.coco_files import metrics_of
from tests.support import cli

MARKUP = "\"'></div></script><img src=x onerror=alert(1)>&amp;猫"
ERRORS = [  # in the training split of `pets`
    ("wrong_class", 0.9, 0, A, "cat", None, "dog"),
    ("spurious_box", 0.8, 0, B, "dog", None, None),
    ("misplaced_box", 0.4, 1, A, "kitten", C, "kitten"),
    ("missing_box", 0.1, 2, None, None, B, "toy"),
]


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=find_chromium(), args=CHROMIUM_FLAGS)


@pytest.fixture
def page(browser):
    """A tab, which may load nothing but its reports, open no dialog and log no error."""
    with browser.new_context(viewport={"width": 1280, "height": 900}) as context:
        faults = []
        context.on("request", lambda request: request.url.endswith(".html") or faults.append(request.url))
        context.on("console", lambda message: message.type != "error" or faults.append(message.text))
        context.on("weberror", lambda error: faults.append(error.error))
        context.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        yield context.new_page()
        assert faults == []


@pytest.fixture
def root(tmp_path):
    return write_pets(tmp_path / "pets")


def suspects_of(index, rows=ERRORS):
    """What `find_suspects` returns for a model that reports the errors `rows`."""
    errors = []
    for kind, score, image, box, label, suggested_box, suggested in rows:
        label, suggested = (name and index.classes.index(name) for name in (label, suggested))
        box, suggested_box = (each and np.array(each, float) for each in (box, suggested_box))
        errors.append(LabelError(kind, score, image, box, label, suggested_box, suggested))
    train = index.splits["train"]
    names = dict(enumerate(index.classes)).get
    return [
        Suspect(each, "train", train.file_name(each.image_index), names(each.label), names(each.suggested_label))
        for each in undecided(errors, train, index)
    ]


def show(page, file, index, rows=ERRORS):
    html.write_page(file, "Review", review_section(suspects_of(index, rows), index), script=review_script())
    page.goto(file.as_uri())


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def decisions(page):
    return page.locator(".suspect").evaluate_all("cards => cards.map(card => card.dataset.decision ?? '')")


def save(page, file):
    with page.expect_download() as download:
        page.get_by_role("button", name="Save fixes.json").click()
    assert download.value.suggested_filename == "fixes.json"
    download.value.save_as(file)
    return file


def test_keys_and_buttons_decide_and_undo_and_a_reload_loses_nothing(page, root, tmp_path):
    show(page, tmp_path / "report.html", x.opened(root))
    press(page, "a", "k", "ArrowRight", "A", "Control+k")
    assert decisions(page) == ["accept", "keep", "", "accept"]
    press(page, "u", "u", "a")
    assert decisions(page) == ["accept", "accept", "", ""]
    page.get_by_role("button", name="Accept: move box").click()
    page.get_by_role("button", name="Accept: add box").click()
    page.get_by_role("button", name="Accept: relabel").click()  # A second click takes the decision back.
    page.reload()
    assert decisions(page) == ["", "accept", "accept", "accept"]
    press(page, "a")
    expect(page.get_by_role("status")).to_have_text("4 accepted, 0 kept, 0 open")

    index = x.opened(root, fixes=save(page, tmp_path / "fixes.json"))
    assert objects(index) == {"1.png": [("dog", *A)], "2.png": [("kitten", *C), ("toy", *B)], "3.png": [("toy", *B)]}
    assert not x.warnings_of(index)


def test_tabs_of_one_report_share_decisions_and_other_reports_do_not(page, root, tmp_path):
    show(page, tmp_path / "report.html", x.opened(root))
    second = page.context.new_page()
    second.goto(page.url)
    press(page, "k")
    expect(second.get_by_role("status")).to_have_text("0 accepted, 1 kept, 3 open")
    show(second, tmp_path / "report.html", x.opened(root), ERRORS[::-1])
    assert not any(decisions(second))
    show(second, tmp_path / "copy.html", x.opened(shutil.copytree(root, tmp_path / "copy")))
    assert not any(decisions(second))


def test_a_second_round_keeps_earlier_decisions_unless_they_are_withdrawn(page, root, tmp_path):
    show(page, tmp_path / "first.html", x.opened(root))
    press(page, "a", "k", "a")
    first = save(page, tmp_path / "first.json")
    show(page, tmp_path / "second.html", x.opened(root, fixes=first), [ERRORS[1], ERRORS[3]])
    assert decisions(page) == [""]
    page.get_by_text("3 earlier decisions").click()
    page.get_by_role("listitem").filter(has_text="move “kitten”").get_by_role("button").click()
    press(page, "a")
    second = save(page, tmp_path / "second.json")
    assert json.loads(second.read_text())["fixes"][:2] == json.loads(first.read_text())["fixes"][:2]
    assert objects(x.opened(root, fixes=second)) == {
        "1.png": [("dog", *A), ("dog", *B)],
        "2.png": [("kitten", *A), ("toy", *B)],
        "3.png": [("toy", *B)],
    }


def test_what_is_decided_is_not_suspected_again_whatever_the_model_suggests(page, root, tmp_path):
    show(page, tmp_path / "report.html", x.opened(root))
    press(page, "k", "a", "a", "k")
    index = x.opened(root, fixes=save(page, tmp_path / "fixes.json"))
    decided = [
        ("spurious_box", 0.9, 0, A, "cat", None, None),
        ("missing_box", 0.9, 0, None, None, np.add(B, 1).tolist(), "dog"),
        ("misplaced_box", 0.9, 1, C, "kitten", A, "kitten"),
        ("missing_box", 0.9, 2, None, None, np.add(B, 1).tolist(), "toy"),
    ]
    new = [
        ("spurious_box", 0.9, 1, B, "toy", None, None),
        ("missing_box", 0.9, 2, None, None, B, "cat"),
        ("missing_box", 0.9, 2, None, None, C, "toy"),
    ]
    assert (len(suspects_of(index, decided)), len(suspects_of(index, new))) == (0, 3)


def test_a_decision_under_a_class_map_holds_without_it(page, root, tmp_path):
    index = x.opened(root, class_map={"cat": "dog", "dog": "cat", "toy": "ball"}, obj_list=("ball", "cat", "dog"))
    rows = [("wrong_class", 0.9, 0, A, "dog", None, "ball"), ("missing_box", 0.9, 2, None, None, B, "cat")]
    show(page, tmp_path / "report.html", index, rows)
    press(page, "a", "a")
    found = objects(x.opened(root, fixes=save(page, tmp_path / "fixes.json")))
    assert (found["1.png"], found["3.png"]) == ([("dog", *B), ("toy", *A)], [("dog", *B)])


def test_users_text_stays_text(page, tmp_path):
    dataset = pets()
    dataset["train"][0] = replace(dataset["train"][0], name="<b>'&lt;\".png", objects=[(MARKUP, *A), ("dog", *B)])
    root = write_pets(tmp_path / "pets", dataset, ("cat", "dog", "kitten", "toy", MARKUP))
    show(page, tmp_path / "first.html", x.opened(root), [("wrong_class", 0.9, 0, B, "dog", None, MARKUP)])
    expect(page.locator("figcaption")).to_contain_text(f"sees “{MARKUP}”.train/<b>'&lt;\".png")
    press(page, "a")
    index = x.opened(root, fixes=save(page, tmp_path / "fixes.json"))
    assert objects(index)["<b>'&lt;\".png"] == [(MARKUP, *A), (MARKUP, *B)]
    show(page, tmp_path / "second.html", index, [])
    expect(page.locator("li")).to_contain_text(f"train/<b>'&lt;\".png: relabel “dog” at 20,2,30,12 as “{MARKUP}”")
    assert (page.locator("img").count(), page.locator("script").count()) == (0, 1)


def test_a_key_does_not_decide_a_suspect_that_is_out_of_sight(page, root, tmp_path):
    page.set_viewport_size({"width": 400, "height": 600})
    show(page, tmp_path / "report.html", x.opened(root))
    page.locator(".suspect").last.scroll_into_view_if_needed()
    press(page, "a")
    assert not any(decisions(page))
    press(page, "a")
    assert decisions(page) == ["accept", "", "", ""]


def test_without_storage_the_page_says_so_and_still_saves(page, root, tmp_path):
    page.add_init_script("Object.defineProperty(window, 'localStorage', {get() { throw new DOMException('off'); }})")
    show(page, tmp_path / "report.html", x.opened(root))
    expect(page.get_by_text("does not store the decisions")).to_be_visible()
    press(page, "k")
    assert [each["decision"] for each in json.loads(save(page, tmp_path / "f.json").read_text())["fixes"]] == ["keep"]


def test_the_headline_counts_likely_errors(root):
    suspects = suspects_of(x.opened(root))
    assert count_suspects(suspects).startswith("2 likely label errors (1 wrong class, 1 spurious box)")
    assert count_suspects(suspects * 2).startswith("4 likely label errors (2 wrong classes, 2 spurious boxes)")
    assert count_suspects(suspects[2:]).startswith("No likely label error")


@pytest.mark.slow
def test_check_shows_the_label_that_was_accepted_in_its_report(page, few_shapes, trained_run, tmp_path):
    folder = shutil.copytree(few_shapes, tmp_path / "shapes")
    correct = metrics_of(cli("check", "--data", folder, "--json"))["splits"]

    def mislabel(coco):
        for each in sorted(coco["annotations"], key=lambda each: each["area"])[-2:]:
            each["category_id"] = each["category_id"] % 3 + 1

    x.edit_json(folder / "annotations/instances_train.json", mislabel)
    check = ["check", "--data", folder, "-w", trained_run.best, "--json"]
    first = metrics_of(cli(*check, "--output", tmp_path / "check"))
    assert first["splits"] != correct and [each["kind"] for each in first["suspects"][:2]] == ["wrong_class"] * 2
    page.goto((tmp_path / "check/report.html").as_uri())
    page.get_by_role("button", name="Accept: relabel").first.click()
    press(page, "ArrowRight", "k")
    half = metrics_of(cli(*check, "--fixes", save(page, tmp_path / "half.json")))
    assert half["splits"] not in (correct, first["splits"])
    remaining = [(each["file"], each["box"]) for each in half["suspects"]]
    assert not any((each["file"], each["box"]) in remaining for each in first["suspects"][:2])

    press(page, "u", "a")
    outcome = cli("check", "--data", folder, "--fixes", save(page, tmp_path / "fixes.json"), "--json")
    assert metrics_of(outcome)["splits"] == correct
    assert all(f"{each['file']}: relabel “{each['label']}”" in outcome.stderr for each in first["suspects"][:2])
