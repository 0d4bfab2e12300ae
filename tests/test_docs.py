"""The examples in the docs work.

Every ```python block is run, and every ```bash block of `PAGES_WITH_RUNNABLE_BASH`. The blocks of a page run in order,
in one namespace and in one folder, which `example_folder` fills with the files that they use. A command that cannot run
in a test goes in a ```sh block. Every efficientdet command, in any block or in a sentence, must at least parse.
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
from efficientdet.commands.benchmark import split_size_flags
from efficientdet.config.settings import OPTIONS, canonical_key, parse_settings
from tests.evaluation.coco_files import detections, write_json
from tests.examples import PAGES, SHELLS, anchors, blocks, efficientdet_args, inline_code, prose, shell_lines
from tests.inference.media import shape_images, write_video
from tests.support import ROOT, TINY_BACKBONE, cli
from utils.generate_docs import API, GENERATED_PAGES

PACKAGE = ROOT / "efficientdet"
PAGES_WITH_RUNNABLE_BASH = ("tutorial.md", "evaluation.md", "prediction.md", "deployment.md")
RUNTIME = re.compile(r"(import|from) (cv2|mediapipe|openvino)\b")  # tests/runtimes runs these examples.
# The examples really train, but with a model so small that it takes a second.
SMALL_MODEL = {"backbone": TINY_BACKBONE, "pretrained": "none", "image_size": 96}
SHORT_RUN = {**SMALL_MODEL, "num_epochs": 1}


def page_id(page):
    return page.relative_to(ROOT).as_posix()


def runnable(page):
    languages = ("python", "bash") if page.name in PAGES_WITH_RUNNABLE_BASH else ("python",)
    return [(language, text) for language, text in blocks(page) if language in languages and not RUNTIME.match(text)]


@pytest.fixture
def example_folder(trained_run, few_shapes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)  # for a bundle
    shutil.copytree(few_shapes, "datasets/cells")
    shutil.copytree(few_shapes / "val", "photos")
    for folder in ("logs/cells/first", "logs/first", "logs/second"):
        shutil.copytree(trained_run.folder, folder)
    shutil.copy(trained_run.best, "best.pth")
    images = shape_images(few_shapes, 4)
    images[0].save("slide.jpg")
    Image.fromarray(np.hstack(images * 2)).save("survey.tif")
    write_video("clip.mp4", images)
    write_json(tmp_path / "results.json", detections([(1, 1, [5, 5, 20, 20], 0.5)]))


@pytest.fixture
def scaled_down(monkeypatch):
    def scale_down(function, overrides):
        def scaled(*arguments, **given):
            parse_settings({key: value for key, value in given.items() if canonical_key(key) in overrides})
            kept = {key: value for key, value in given.items() if canonical_key(key) not in overrides}
            return function(*arguments, **kept | overrides)

        monkeypatch.setattr(efficientdet, function.__name__, scaled)

    scale_down(efficientdet.train, SHORT_RUN)
    scale_down(efficientdet.create_model, SMALL_MODEL)


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if runnable(page)], ids=page_id)
def test_examples_run(page, example_folder, scaled_down):
    namespace = {"__name__": "__main__"}
    for number, (language, text) in enumerate(runnable(page), 1):
        if language == "python":
            exec(compile(text, f"{page.name}, example {number}", "exec"), namespace)
            continue
        for line in shell_lines(text):
            assert efficientdet_args(line), f"{line!r} runs another program, so it belongs in a ```sh block"
            result = cli(*efficientdet_args(line))
            assert result.returncode == 0, f"{line}\n{result.stderr}"


def parser_of(command):
    parser = Parser(command, None)
    import_module(f"efficientdet.cli.{command}").add_arguments(parser)
    parser.add_switch("Output", "--json", "")
    return parser


def parse_commands(script):
    """Parse each efficientdet command of a shell script, and return how many there are."""
    commands = list(filter(None, map(efficientdet_args, shell_lines(script))))
    for command, *flags in commands:
        if "--help" not in flags:
            given = vars(parser_of(command).parse(flags))
            if command == "benchmark":
                _, given = split_size_flags(given)
            parse_settings({key: value for key, value in given.items() if key in OPTIONS and "$" not in str(value)})
    return len(commands)


@pytest.mark.parametrize("script", sorted(ROOT.glob("docs/examples/*.sh")), ids=page_id)
def test_commands_of_example_scripts_parse(script):
    assert parse_commands(script.read_text(encoding="utf-8")) > 0


@pytest.mark.parametrize("page", PAGES, ids=page_id)
def test_commands_parse(page):
    parse_commands("\n".join(text for language, text in blocks(page) if language in SHELLS))
    for command, *flags in filter(
        None, map(efficientdet_args, inline_code(page))
    ):  # A sentence may quote part of a command.
        assert command in COMMANDS
        known = re.findall(r"(?<![\w-])--\w+", parser_of(command).format_help())
        used = {"--" + flag[2:].split("=")[0].replace("-", "_") for flag in flags if flag.startswith("--")}
        assert used <= set(known)


@pytest.mark.parametrize("page", PAGES, ids=page_id)
def test_links_lead_to_a_file_and_a_heading(page):
    for file, anchor in re.findall(r"\]\((?!\w+:)([^)#\s]*)#?([^)\s]*)\)", prose(page)):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            assert anchors(target).count(anchor) == 1, f"{file}#{anchor}"


def test_the_readme_links_to_every_page():
    readme = ROOT / "README.md"
    assert [page for page in PAGES if page != readme and f"]({page_id(page)})" not in prose(readme)] == []


def test_the_files_in_the_guide_for_contributors_exist():
    paths = [text for text in inline_code(ROOT / "CONTRIBUTING.md") if re.fullmatch(r"[\w/]+(/|\.py|\.h)", text)]
    assert [path for path in paths if not (ROOT / path).exists() and not any(PACKAGE.rglob(path.rstrip("/")))] == []


def test_every_script_is_on_the_page_of_measurements():
    scripts = [file.name for file in ROOT.glob("utils/*.py") if "__main__" in file.read_text(encoding="utf-8")]
    page = (ROOT / "utils/README.md").read_text(encoding="utf-8")
    assert set(scripts) - set(re.findall(r"python utils/(\w+\.py)", page)) == set()


@pytest.mark.parametrize("name", GENERATED_PAGES)
def test_generated_pages_are_current(name):
    text = (ROOT / "docs" / name).read_text(encoding="utf-8")
    assert text == GENERATED_PAGES[name](), "Run `python utils/generate_docs.py`."


def test_the_api_reference_has_every_public_name():
    listed = [name for names in API.values() for name in names]
    assert sorted(listed) == sorted(efficientdet.__all__)


@pytest.mark.parametrize(
    "line",
    [
        "efficientdet eval -w 'a b'  # comment",
        ".venv/bin/efficientdet eval -w 'a b' > log",
        "X=1 python -m efficientdet eval -w 'a b' | cat",
        "torchrun --nnodes 2 eval.py -w 'a b'",
    ],
)
def test_every_spelling_of_a_command_is_recognized(line):
    assert efficientdet_args(line) == ["eval", "-w", "a b"]
