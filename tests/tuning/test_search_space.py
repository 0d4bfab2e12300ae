"""Parsing the `search:` block and the flags of `tune`."""

import pytest

from efficientdet.config.yaml_loader import read_yaml
from efficientdet.tuning.search_space import Range, parse_space, serialize_space
from tests.support import cli


def test_a_block_holds_ranges_and_choices_of_any_kind_of_setting(tmp_path):
    (tmp_path / "block.yml").write_text(
        "lr: {low: 1e-4, high: 1e-2, log: true}\n"
        "batch-size: {low: 4, high: 16}\n"
        "augment: [light, STRONG, strong]\n"
        "head_only: [no, yes]\n"
        "image_size: [256, 640x384]\n"
        "scale_jitter: [[0.5, 1.5], [1, 1]]\n"
    )
    space = parse_space(read_yaml(tmp_path / "block.yml"))
    assert space == {
        "lr": Range(1e-4, 1e-2, log=True),
        "batch_size": Range(4, 16, log=False),
        "augment": ["light", "strong"],
        "head_only": [False, True],
        "image_size": [[256, 256], [640, 384]],
        "scale_jitter": [[0.5, 1.5], [1.0, 1.0]],
    }
    assert parse_space(serialize_space(space)) == space


def test_keys_may_be_aliases():
    space = parse_space({"batch": {"low": 4, "high": 16}, "imgsz": [256]})
    assert space == {"batch_size": Range(4, 16, log=False), "image_size": [[256, 256]]}


@pytest.mark.parametrize(
    ("block", "message"),
    [
        ("{}", "is empty"),
        ("{weight_decy: [1]}", "Did you mean 'weight_decay'"),
        ("{num_epochs: [1, 2]}", "the same in every trial"),
        ("{epochs: [1, 2]}", "num_epochs must be the same in every trial"),
        ("{output: [a, b]}", "the same in every trial"),
        ("{lr: 0.1}", "move it out of the block"),
        ("{lr: []}", "has 0 choices"),
        (f"{{seed: {list(range(101))}}}", "has 101 choices"),
        ("{lr: [0.1, fast]}", "lr cannot be 'fast'"),
        ("{lr: [0.1, auto]}", "lr cannot be 'auto'"),
        ("{lr: {min: 1, max: 2}}", "A range has low, high"),
        ("{lr: {low: 2, high: 1}}", "low less than high"),
        ("{lr: {low: 1, high: .inf}}", "lr cannot be"),
        ("{lr: {low: 1, high: 2, log: maybe}}", "log cannot be"),
        ("{flip: {low: 0, high: 1, log: true}}", "no logarithm"),
        ("{flip: {low: 0, high: 2}}", "at most 1"),
        ("{augment: {low: none, high: strong}}", "List its choices"),
        ("{batch_size: [2], batch-size: [4]}", "given twice"),
        ("{batch_size: [2], batch: [4]}", "batch_size is given twice"),
    ],
)
def test_a_bad_block_is_refused_with_its_file_and_the_fix(tmp_path, block, message):
    (tmp_path / "project.yml").write_text(f"data: nowhere\nsearch: {block}\n")
    result = cli("tune", "-p", tmp_path / "project.yml", "--output", tmp_path / "search")
    assert result.returncode == 2
    assert "project.yml: search" in result.stderr and message in result.stderr
    assert not (tmp_path / "search").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--trials 0", "from 1 to 1000"),
        ("--address ray://head.invalid:10001", "expected HOST:PORT"),
        ("--address head.invalid", "expected HOST:PORT"),
        ("--address head.invalid:70000", "expected HOST:PORT"),
        ("--gpus_per_trial 1.5", "a whole number, or a fraction"),
        ("--gpus_per_trial 1 --device cpu", "asks for the CPU"),
        ("--gpus_per_trial 0 --device cuda", "device is cuda"),
        ("--gpus_per_trial 1 --devices 2", "Remove devices"),
        ("--device cuda:1", "CUDA_VISIBLE_DEVICES"),
        ("-w last", "For a search use --resume"),
        ("--resume nowhere", "does not exist"),
        ("", "No dataset was named"),
    ],
)
def test_bad_flags(flags, message):
    result = cli("tune", *flags.split())
    assert result.returncode == 2 and message in result.stderr
