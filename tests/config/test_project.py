"""Project files, in the ways that people write them."""

from pathlib import Path

import pytest

from efficientdet.config.project import find_project, load_settings, write_project
from efficientdet.config.yaml_loader import read_yaml
from efficientdet.errors import InputError
from tests.data.exports import write

TEXT = """\
project_name: 2024  # the folder
num_gpus: 0
lr: 1e-3
head_only: yes
mean: [0.485, 0.456, 0.406]
anchors_scales: '[2 ** 0, 2 ** (1.0 / 2.0)]'
anchors_ratios: '[(1.0, 1.0), (1.4, 0.7)]'
obj_list: [no, on, 1, 010, '', null, 1.50, 猫]
"""
VALUES = {
    "project_name": "2024",
    "num_gpus": 0,
    "lr": 0.001,
    "head_only": True,
    "mean": (0.485, 0.456, 0.406),
    "anchors_scales": (1.0, 2**0.5),
    "anchors_ratios": ((1.0, 1.0), (1.4, 0.7)),
    "obj_list": ("no", "on", "1", "010", "", "null", "1.50", "猫"),
}
SPELLINGS = {
    "plain": TEXT.encode(),
    "a BOM and CRLF": TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
    "CR": TEXT.replace("\n", "\r").encode(),
    "UTF-16": TEXT.encode("utf-16"),
    "document marks": f"---\n{TEXT}...\n---\n".encode(),
    "tabs between and after": TEXT.replace(": ", ":\t").replace("\n", "\t\n\t\n\t# a note\n").encode(),
    "hyphens in keys": TEXT.replace("head_only", "head-only").encode(),
    "unquoted arithmetic": TEXT.replace("'[", "[").replace("]'", "]").encode(),
    "nested lists": TEXT.replace("'[(1.0, 1.0), (1.4, 0.7)]'", "\n  - [1, 1]\n  - [1.4, 0.7]").encode(),
    "a key repeated with the same value": (TEXT + "lr: 1e-3\n").encode(),
    "merged": (TEXT + "<<: {lr: 5, num_gpus: 3}\n").encode(),
    "empty values": (TEXT + "val_set:\nseed: ~\noptim: auto\n").encode(),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_gives_the_same_settings(tmp_path, spelling):
    (file := tmp_path / "a.yml").write_bytes(SPELLINGS[spelling])
    assert load_settings(file, {}) == VALUES


@pytest.mark.parametrize(
    "text", ["sets\\new\\table", "'sets\\new\\table'", '".\\sets\\new\\table\\"', '"sets\\\\new\\\\table"']
)
def test_windows_paths_are_relative_to_the_file(tmp_path, text):
    file = write(tmp_path / "projects/a.yml", f"data: {text}\n")
    assert load_settings(file, {}) == {"data": tmp_path / "projects/sets/new/table"}


def test_a_drive_in_double_quotes_is_not_read_as_escapes(tmp_path):
    assert read_yaml(write(tmp_path / "a.yml", 'a: "C:\\Users\\new"\nb: "C:\\\\new"')) == {
        "a": "C:\\Users\\new",
        "b": "C:\\new",
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("lr: 1\nobj_list:\n\t- cat\n", "Indent with spaces.*line 3"),
        ("lr: 1\nseed: 2\nlr: 3\n", "line 3: 'lr' is given twice"),
        ("lr: 1\nseed:2\noptim: sgd\n", "space after each colon.*line 2"),
        ("lr: 1\nseed:\xa02\n", "space after each colon.*line 2.*seed:<no-break space>2"),
        ("lr: 1\nobj_list: [cat,\xa0dog]\n", "line 2: a no-break space"),
        ("obj_list:\n  -\xa0cat\n  -\xa0dog\n", "line 2: a no-break space"),
        ("data: \xa0cells\n", "line 1: a no-break space"),
        ("class_map:\n\xa0\xa0cat: dog\n", "line 2: a no-break space"),
        ("obj_list: [a, b\nlr: 1\n", "line 1.*expected ',' or ']'"),
        ('data: "sets\\cells"', "single quotes.*line 1"),
        ('data: "sets\\UFFFFFFFF"', "single quotes"),
        ('data: "sets\\new"', "data cannot be .*single quotes"),
        ("obj_list: [*star]", "put it in quotes"),
        ("lr: !!python/object/apply:os.getcwd []", "the tag .* is not supported"),
        ("lr: 1\n---\nlr: 2\n", "more than one document"),
        ("lr: 1\nseed: \x07\n", "unacceptable character #x0007"),
        ("? [a]\n: 1\n", "a key must be a plain name"),
        ("search: &a {x: *a}", "refers to nothing"),
        ("<<: lr", "line 1: `<<` can only merge mappings"),
        ("- lr\n", "expected lines of `key: value`"),
        ("", "expected lines of `key: value`"),
        ("num_epoch: 3", "unknown setting 'num_epoch'. Did you mean 'num_epochs'"),
        ("lr: 0,001", "lr cannot be '0,001': expected a number above 0"),
        ("mean: [123.7, 116.3, 103.5]", "on a scale of 0 to 1"),
    ],
)
def test_a_mistake_is_reported_with_its_file_line_and_fix(tmp_path, text, message):
    with pytest.raises(InputError, match=rf"(?s)a\.yml.*{message}"):
        load_settings(write(tmp_path / "a.yml", text), {})


def test_aliases_merge_in_order_and_count_towards_the_depth(tmp_path):
    text = "a: &a {x: 1, y: 1}\nb: &b {y: 2, z: 2}\nc: {<<: [*a, *b], x: 3}\n"
    assert read_yaml(write(tmp_path / "a.yml", text))["c"] == {"x": "3", "y": "1", "z": "2"}
    with pytest.raises(InputError, match="line 2: nested deeper"):
        read_yaml(write(tmp_path / "a.yml", f"a: &a {'[' * 15}{']' * 15}\nb: {'[' * 15}*a{']' * 15}"))


def test_an_anchor_can_be_redefined(tmp_path):
    assert read_yaml(write(tmp_path / "a.yml", "a: &x 1\nb: &x 2\nc: *x"))["c"] == "2"


def test_aliases_cannot_multiply_a_long_text(tmp_path):
    with pytest.raises(InputError, match="line 2: more than the limit of 50,000 values"):
        read_yaml(write(tmp_path / "a.yml", f"a: &a {'x' * 100_000}\nb: [{'*a, ' * 60}]"))


def test_a_flag_overrides_the_file(tmp_path):
    settings = load_settings(
        write(tmp_path / "cells.yaml", "lr: 1\nseed: 4\nnum_gpus: 4"), {"lr": "2", "device": "cpu"}
    )
    assert settings == {"project_name": "cells", "lr": 2, "seed": 4, "device": "cpu"}


def test_projects_are_found_in_order(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert find_project("shapes").parent.parent.name == "config"
    for path in ("configs/shapes.yml", "projects/shapes.yaml"):
        assert find_project("shapes") != write(Path(path), "lr: 1") == find_project("shapes")
    assert find_project("shapes.yaml") == find_project("projects\\shapes.yaml") == Path("projects/shapes.yaml")
    for name, message in (("shape", "Known projects: .*shapes"), ("x" * 500, "Known"), ("configs", "use --data")):
        with pytest.raises(InputError, match=message):
            find_project(name)


def test_written_settings_read_back_the_same(tmp_path):
    values = VALUES | {"data": tmp_path / "my: set", "image_size": (64, 96), "max_time": 5400.0, "es_min_delta": 1e-7}
    values["obj_list"] += ("a\tb", "c\xa0d", 'say "C:\\x"', "e, f")
    write_project(tmp_path / "config.yaml", values | {"output": tmp_path, "resume": True})
    assert load_settings(tmp_path / "config.yaml", {}) == values


def test_a_line_can_be_added_to_a_written_project(tmp_path):
    write_project(file := tmp_path / "best.yaml", {"lr": 0.01, "batch_size": 4})
    file.write_text(file.read_text() + "seed: 3\n")
    assert load_settings(file, {}) == {"project_name": "best", "lr": 0.01, "batch_size": 4, "seed": 3}


def test_a_run_folder_means_its_best_checkpoint(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for run in ("last", "run"):
        (tmp_path / run).mkdir()
        (tmp_path / run / "best.pth").touch()
    (file := tmp_path / "cells.yml").write_text("teacher: run\n")
    values = load_settings(file, {"weights": "run"})
    assert values["teacher"].resolve() == values["load_weights"].resolve() == tmp_path / "run" / "best.pth"
    assert load_settings(None, {"weights": "last"}) == {"load_weights": Path("last")}
