import json
import subprocess
import sys

from tests.support import environment

BAD_COMMANDS = {
    "train": "No dataset was named",
    "train --data typo": "typo: there is no such folder",
    "eval -w typo.pth --data .": "typo.pth: there is no such file",
    "eval -w model.pth --data typo": "typo: there is no such folder",
    "eval -w young": "young has not been validated yet",
    "predict -w typo.pth a.png": "typo.pth: there is no such file",
    "predict -w model.pt2 a.png": "can run code",
    "predict -w model.pth a.png --batch_size 0": "batch_size cannot be",
    "predict -w model.pth clip.mp4": ".[video]",
    "export -w model.pth -p typo": "No project",
    "export -w model.onnx": "already exported",
    "export -w model.pth": ".[onnx]",
}
WITHOUT_EXTRAS = """
import json, sys
from efficientdet import errors
from tests.support import cli
errors.find_spec = lambda module: None
print(json.dumps([(*cli(*line.split()), "torch" in sys.modules) for line in sys.argv[1:]]))
"""


def test_bad_input_is_refused_without_waiting_for_torch(tmp_path):
    (tmp_path / "young").mkdir()
    for name in ("young/last.pth", "model.pth", "model.onnx", "a.png", "clip.mp4"):
        (tmp_path / name).touch()
    printed = subprocess.check_output(
        [sys.executable, "-c", WITHOUT_EXTRAS, *BAD_COMMANDS], cwd=tmp_path, env=environment()
    )
    for (line, expected), (status, _, message, imported) in zip(BAD_COMMANDS.items(), json.loads(printed), strict=True):
        assert (status, imported) == (2, False) and expected in message, line
