"""Input past a limit is refused by a real process that has 4 GB of address space."""

import subprocess
import sys

import pytest

from tests.data import exports as x
from tests.data.test_image_io import png_bytes
from tests.support import environment

CAPPED = """
import sys
if sys.platform == "linux":
    import resource
    resource.setrlimit(resource.RLIMIT_AS, (4 << 30, 4 << 30))
from efficientdet.cli import main
sys.exit(main(sys.argv[1:]))
"""
ONE = {"train": [x.LabeledImage("a.png", (40, 40), [("cat", 1, 1, 30, 30)])]}
LAUGHS = "a0: &a0 [x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]\n" for n in range(9)
)
ENTITIES = "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(10))


def assert_refused(cause, *words):
    done = subprocess.run(
        [sys.executable, "-c", CAPPED, "check", *map(str, words)],
        env=environment(OPENBLAS_NUM_THREADS="1"),
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert done.returncode == 2, done.stderr
    assert done.stderr.startswith("Error: ") and cause in done.stderr


PROJECTS = {
    "limit of 1,048,576 bytes": "# " + "x" * (1 << 20),
    "nested deeper than the limit of 20": "search: " + "[" * 500_000,
    "limit of 50,000 values": LAUGHS,
    "limit of 100 aliases": "a: &a x\nb: [" + "*a, " * 101 + "]",
    "too large": "anchors_scales: '[9 ** 9 ** 9 ** 9]'",
    "limit of 2000 characters": "anchors_scales: '[" + "1 + " * 100_000 + "1]'",
    "nested deeper than the limit of 32": "anchors_scales: '" + "-" * 1000 + "1'",
}


@pytest.mark.parametrize("cause", PROJECTS)
def test_project_files(tmp_path, cause):
    assert_refused(cause, "-p", x.write(tmp_path / "a.yml", PROJECTS[cause]))


@pytest.mark.parametrize("side", [16_000, 100_000])
def test_pixels(tmp_path, side):
    (x.yaed(tmp_path, ONE) / "train/a.png").write_bytes(png_bytes(side, side, 8, 2))
    assert_refused("train/a.png has more than the limit of 250,000,000 pixels", "--data", tmp_path)


@pytest.mark.parametrize(
    ("export", "file", "text", "cause"),
    [
        (x.yaed, "annotations/instances_train.json", "[" * 1_000_000, "nested too deeply"),
        (x.yaed, "annotations/instances_train.json", '{"images": ' + "9" * 1_000_000 + "}", "too long"),
        (
            x.yaed,
            "annotations/instances_train.json",
            f'{{"images": [{{"id": 1, "file_name": "{"a" * 1001}"}}]}}',
            "over 1000",
        ),
        (
            x.voc,
            "Annotations/a.xml",
            f'<!DOCTYPE a [<!ENTITY e0 "x">{ENTITIES}]><annotation>&e10;</annotation>',
            "entities",
        ),
        (x.yolo, "data.yaml", LAUGHS + "names: *a9", "limit of 50,000 values"),
    ],
    ids=["JSON nesting", "JSON number", "file name", "XML entities", "data.yaml"],
)
def test_annotations(tmp_path, export, file, text, cause):
    x.write(export(tmp_path, ONE) / file, text)
    assert_refused(cause, "--data", tmp_path)


@pytest.mark.parametrize(("export", "file"), [(x.voc, "Annotations/a.xml"), (x.yolo, "labels/train/a.txt")])
def test_the_size_of_one_images_annotations(tmp_path, export, file):
    with (export(tmp_path, ONE) / file).open("ab") as stream:
        stream.truncate(64 << 20)
    assert_refused("limit of 33,554,432 bytes", "--data", tmp_path)
