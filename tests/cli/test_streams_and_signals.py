import os
import signal
import subprocess
from pathlib import Path

import pytest

from efficientdet.cli import main
from efficientdet.config.export_formats import ExportFormat
from efficientdet.exporters import exporter
from efficientdet.exporters.verify import ExportDifference
from tests.support import COMMAND, cli, environment

pytestmark = pytest.mark.skipif(os.name == "nt", reason="needs POSIX pipes and signals")


@pytest.fixture
def closed_pipe():
    read_end, write_end = os.pipe()
    os.close(read_end)
    yield write_end
    os.close(write_end)


def run(*args, stdout, stderr=subprocess.PIPE, unbuffered=""):
    env = environment(PYTHONUNBUFFERED=unbuffered)
    return subprocess.run([*COMMAND, *map(str, args)], stdout=stdout, stderr=stderr, env=env, text=True, timeout=600)


@pytest.mark.parametrize("unbuffered", ["", "1"])
@pytest.mark.parametrize("args", [["--help"], ["predict", "--help"]])
def test_a_closed_pipe_is_no_error(closed_pipe, args, unbuffered):
    result = run(*args, stdout=closed_pipe, unbuffered=unbuffered)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.slow
def test_check_writes_its_report_although_both_pipes_are_closed(closed_pipe, few_shapes, tmp_path):
    args = ["check", "--data", few_shapes, "--output", tmp_path, "--json"]
    assert run(*args, stdout=closed_pipe, stderr=closed_pipe, unbuffered="1").returncode == 0
    assert (tmp_path / "report.html").is_file()


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_json_document_that_is_lost_to_a_full_disk_is_an_error(few_shapes, monkeypatch, capsys):
    with Path("/dev/full").open("w") as full, monkeypatch.context() as patch:
        patch.setattr("sys.stdout", full)
        assert main(["check", "--data", str(few_shapes), "--json"]) == 1
    assert "The JSON document could not be written (No space" in capsys.readouterr().err


@pytest.fixture
def commands(few_shapes, trained_run, monkeypatch):
    """The arguments of each command that writes to the folder after them, and the name of a file that it writes."""
    monkeypatch.setattr(ExportFormat, "convert", lambda *_: (b"model", {}))  # It is slow, and is not the subject here.
    monkeypatch.setattr(ExportFormat, "load", lambda *_: None)
    monkeypatch.setattr(exporter, "verify_export", lambda *_: ExportDifference(1, 0.0, 0.0))
    return {
        "export": (["export", "-w", trained_run.best, "--format", "pt2", "--output"], "best.pt2"),
        "check": (["check", "--data", few_shapes, "--output"], "report.html"),
        "eval": (["eval", "-w", trained_run.best, "--data", few_shapes, "--output"], "metrics.json"),
        "predict": (["predict", "-w", trained_run.best, few_shapes / "val", "--output"], "predictions.json"),
    }


def signal_while_writing(monkeypatch, folder, number):
    fsync = os.fsync

    def signal_first(descriptor):
        if any(folder.glob(".*.partial")):
            assert signal.getsignal(number) != signal.SIG_DFL, "the signal would kill the process"
            signal.raise_signal(number)
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", signal_first)


@pytest.fixture
def hangup():
    """Sets the action for SIGHUP, which pytest may have inherited as ignored."""
    previous = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    yield lambda action: signal.signal(signal.SIGHUP, action)
    signal.signal(signal.SIGHUP, previous)


@pytest.mark.parametrize(
    ("command", "name"),
    [("export", "SIGTERM"), ("export", "SIGHUP"), ("check", "SIGHUP"), ("eval", "SIGTERM"), ("predict", "SIGHUP")],
)
def test_a_terminated_command_leaves_no_partial_file(commands, hangup, tmp_path, monkeypatch, command, name):
    number = signal.Signals[name]
    signal_while_writing(monkeypatch, tmp_path, number)
    result = cli(*commands[command][0], tmp_path)
    assert result.returncode == 128 + number and f"Stopped by {name}" in result.stderr
    assert (list(tmp_path.glob(".*")), signal.getsignal(number)) == ([], signal.SIG_DFL)


def test_an_ignored_sighup_stays_ignored(commands, hangup, tmp_path, monkeypatch):
    hangup(signal.SIG_IGN)
    signal_while_writing(monkeypatch, tmp_path, signal.SIGHUP)
    assert cli(*commands["export"][0], tmp_path).returncode == 0


@pytest.mark.parametrize("command", ["export", "check", "eval", "predict"])
def test_only_the_leftovers_of_the_same_file_are_removed(commands, tmp_path, command):
    args, name = commands[command]
    kept = {".other.onnx.0123abcd.partial", f".{name}.mine.partial"}
    for file in (*kept, f".{name}.0123abcd.partial"):
        (tmp_path / file).touch()
    assert cli(*args, tmp_path).returncode == 0
    assert {file.name for file in tmp_path.glob(".*")} == kept
