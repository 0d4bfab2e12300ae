"""The examples in the README and the docs."""

import re
import shlex
import textwrap

from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SHELLS = ("bash", "sh", "console", "powershell")
_FENCE = re.compile(r"^( *)```(\w*)[^\n]*\n(.*?)^\1```", re.MULTILINE | re.DOTALL)
_PROGRAM = re.compile(r"(?:^|-m |bin/|\$ |srun |exec |=\S* )efficientdet (?=[a-z])|\b(?P<verb>train|eval)\.py\b")


def blocks(page):
    """Each fenced block's language and text."""
    return [(language, textwrap.dedent(text)) for _, language, text in _FENCE.findall(page.read_text(encoding="utf-8"))]


def inline_code(page):
    return re.findall(r"`([^`]+)`", _FENCE.sub("", page.read_text(encoding="utf-8")))


def shell_lines(text):
    lines = (line.strip() for line in text.replace("\\\n", " ").splitlines())
    return [part.strip() for line in lines if line and not line.startswith("#") for part in line.split("&&")]


def our_command(line):
    """The verb and the flags, if the line runs this program in any of its spellings."""
    if (found := _PROGRAM.search(line.partition(" #")[0])) is None:
        return None
    words = shlex.split(re.split(r" [|>;]| \d>", line[found.end() :])[0], comments=True)
    return [found["verb"], *words] if found["verb"] else words
