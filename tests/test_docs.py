"""The docs' examples work.

Every ```python block is run, and every ```bash block of the pages in `SHELL_IS_RUN`. A page's blocks run in order, in
one namespace and in one folder that `reader_folder` fills with the files that examples name. A command that cannot run
in a test goes in a ```sh block. Every command of ours, in any block or in a sentence, must at least parse.
"""

import re
import shutil
from importlib import import_module

import numpy as np
import pytest
from PIL import Image

import efficientdet
from efficientdet.cli import COMMANDS
from efficientdet.cli.flags import Parser
from efficientdet.config.settings import OPTIONS, parse_settings
from tests.evaluation.scenes import detections, write_json
from tests.examples import PAGES, SHELLS, blocks, inline_code, our_command, shell_lines
from tests.inference.media import shape_pictures, write_video
from tests.support import TINY_BACKBONE, cli

SHELL_IS_RUN = ("evaluation.md", "prediction.md", "deployment.md")
# Examples train for real, but on a scale that takes a second.
SMALL_MODEL = {"backbone": TINY_BACKBONE, "pretrained": "none", "image_size": 96}
SHORT_RUN = {**SMALL_MODEL, "num_epochs": 1}


def runnable(page):
    languages = ("python", "bash") if page.name in SHELL_IS_RUN else ("python",)
    return [(language, text) for language, text in blocks(page) if language in languages]


@pytest.fixture
def reader_folder(trained_run, few_shapes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(few_shapes, "datasets/cells")
    shutil.copytree(few_shapes / "val", "photos")
    shutil.copytree(trained_run.folder, "logs/cells/first")
    shutil.copy(trained_run.best, "best.pth")
    pictures = shape_pictures(few_shapes, 4)
    pictures[0].save("slide.jpg")
    Image.fromarray(np.hstack(pictures * 2)).save("survey.tif")
    write_video("clip.mp4", pictures)
    write_json(tmp_path / "results.json", detections([(1, 1, [5, 5, 20, 20], 0.5)]))


@pytest.fixture
def scaled_down(monkeypatch):
    def scale_down(function, smaller):
        def scaled(*arguments, **given):
            parse_settings({key: value for key, value in given.items() if key in smaller})
            return function(*arguments, **given | smaller)

        monkeypatch.setattr(efficientdet, function.__name__, scaled)

    scale_down(efficientdet.train, SHORT_RUN)
    scale_down(efficientdet.create_model, SMALL_MODEL)


@pytest.mark.parametrize("page", [page for page in PAGES if runnable(page)], ids=lambda page: page.name)
def test_examples_run(page, reader_folder, scaled_down):
    namespace = {"__name__": "__main__"}
    for number, (language, text) in enumerate(runnable(page), 1):
        if language == "python":
            exec(compile(text, f"{page.name}, example {number}", "exec"), namespace)
            continue
        for line in shell_lines(text):
            assert our_command(line), f"{line!r} is another program's, so it belongs in a ```sh block"
            outcome = cli(*our_command(line))
            assert outcome.returncode == 0, f"{line}\n{outcome.stderr}"


def parser_of(verb):
    parser = Parser(verb, None)
    import_module(f"efficientdet.cli.{verb}").add_arguments(parser)
    parser.add_switch("Output", "--json", "")
    return parser


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_parse(page):
    lines = [line for language, text in blocks(page) if language in SHELLS for line in shell_lines(text)]
    for verb, *flags in filter(None, map(our_command, lines)):
        if "--help" not in flags:
            given = vars(parser_of(verb).parse(flags))
            parse_settings({key: value for key, value in given.items() if key in OPTIONS and "$" not in str(value)})
    for verb, *flags in filter(None, map(our_command, inline_code(page))):  # a sentence may quote part of a command
        assert verb in COMMANDS
        known = re.findall(r"(?<![\w-])--\w+", parser_of(verb).format_help())
        assert {"--" + flag[2:].split("=")[0].replace("-", "_") for flag in flags if flag.startswith("--")} <= set(
            known
        )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!\w+:|#)([^)#\s]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize(
    "line",
    [
        "efficientdet eval -w 'a b'  # comment",
        ".venv/bin/efficientdet eval -w 'a b' > log",
        "X=1 python -m efficientdet eval -w 'a b' | cat",
        "torchrun --nnodes 2 eval.py -w 'a b'",
    ],
)
def test_every_spelling_of_a_command_is_seen(line):
    assert our_command(line) == ["eval", "-w", "a b"]
