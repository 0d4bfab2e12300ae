import hashlib
import random
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from efficientdet.common import console
from efficientdet.weights import download, pretrained
from efficientdet.weights.download import DownloadError
from tests.support import environment

BODY = random.Random(0).randbytes(300_000)
HASH = hashlib.sha256(BODY).hexdigest()[:8]
NAME = f"weights-{HASH}.pth"


@pytest.fixture
def cached(server, tmp_path, monkeypatch):
    """Where the file that the server publishes belongs."""
    monkeypatch.setattr(pretrained, "COCO_FILES", [NAME])
    server.files[NAME] = BODY
    return tmp_path / "weights" / NAME


def fetch(cached, answer_seconds=60):
    return pretrained.download_coco_weights(0, cached.parent.parent, answer_seconds)


def left_in_cache(cached):
    return [file.name for file in cached.parent.iterdir() if file.suffix not in (".lock", ".failed")]


def wait_until(condition):
    for _ in range(6000):
        if condition():
            return
        time.sleep(0.01)
    raise TimeoutError


def test_a_good_download_is_cached(server, cached):
    server.faults = ["redirect"]  # as GitHub's releases do
    assert fetch(cached) == fetch(cached) == cached
    assert (cached.read_bytes(), len(server.requests), left_in_cache(cached)) == (BODY, 2, [NAME])


@pytest.mark.parametrize(
    ("faults", "body", "message"),
    [
        (["cut"] * download.ATTEMPTS, BODY, "cut off after 150,000 of 300,000 bytes"),
        ([], BODY[::-1], f"hash starts with .*, not {HASH}"),
        ([], None, "HTTP 404"),
        (["stall"], BODY, "stalled"),
        ([], BODY * 2, "not the published file"),
    ],
    ids=["cut off", "wrong hash", "404", "stalled", "too long"],
)
def test_a_bad_download_leaves_nothing_and_the_next_one_works(server, cached, monkeypatch, faults, body, message):
    server.faults, server.files[NAME] = list(faults), body
    with monkeypatch.context() as patch, pytest.raises(DownloadError, match=message) as refusal:
        patch.setattr(download, "STALL_SECONDS", 1 if "stall" in faults else 60)
        patch.setattr(download, "LARGEST_BYTES", len(BODY))
        fetch(cached)
    assert f"fetch {server.url}/{NAME} elsewhere, then put it in {cached.parent}" in str(refusal.value)
    assert left_in_cache(cached) == []
    server.files[NAME] = BODY
    assert fetch(cached).read_bytes() == BODY


def test_a_server_that_never_answers_is_given_up(server, cached):
    server.faults = ["silent"]
    with pytest.raises(DownloadError, match=r"no answer in 0\.2 seconds"):
        fetch(cached, 0.2)


def test_a_mirror_that_is_no_url_is_reported(cached, monkeypatch):
    monkeypatch.setenv(pretrained.MIRROR_VARIABLE, "a folder")
    with pytest.raises(DownloadError, match="unknown url type"):
        fetch(cached)


def test_a_download_that_breaks_off_is_tried_again(server, cached):
    server.faults = ["cut"]
    assert fetch(cached).read_bytes() == BODY


def test_a_damaged_file_and_a_killed_download_are_replaced(cached):
    cached.parent.mkdir()
    cached.write_bytes(BODY[:-1])
    cached.with_name(f".{NAME}.1234abcd.partial").write_bytes(BODY[:9])
    assert (fetch(cached).read_bytes(), left_in_cache(cached)) == (BODY, [NAME])


@pytest.mark.parametrize("folder", ["weights", "torch/hub/checkpoints"], ids=["by hand", "by effdet"])
def test_a_file_that_is_already_here_needs_no_server(server, cached, tmp_path, folder):
    (tmp_path / folder).mkdir(parents=True)
    (tmp_path / folder / NAME).write_bytes(BODY)
    assert (fetch(cached), server.requests) == (tmp_path / folder / NAME, [])


def test_two_processes_download_once(server, cached):
    cached.parent.mkdir()
    server.faults = ["stall"]
    script = (
        "import pathlib, sys; from efficientdet import console; from efficientdet.weights.download import download;"
        "console.show_messages(); download(sys.argv[1], pathlib.Path(sys.argv[2]), sys.argv[3], 60)"
    )
    command = [sys.executable, "-c", script, f"{server.url}/{NAME}", str(cached), HASH]
    pair = [subprocess.Popen(command, env=environment(), stdout=subprocess.PIPE, text=True) for _ in range(2)]
    first_words = sorted(process.stdout.readline().split(" ")[0] for process in pair)
    whole_too_early = cached.exists()
    server.released.set()
    for process in pair:
        process.communicate(timeout=60)
    assert (first_words, [process.returncode for process in pair]) == (["Downloading", "Waiting"], [0, 0])
    assert (len(server.requests), cached.read_bytes(), whole_too_early) == (1, BODY, False)


def test_one_who_waits_sees_the_progress(server, cached, said, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: False)
    monkeypatch.setattr(console, "SECONDS_BETWEEN_PLAIN_LINES", 0.5)
    server.faults = ["stall"]
    with ThreadPoolExecutor() as pool:
        outcomes = [pool.submit(fetch, cached) for _ in range(2)]
        wait_until(lambda: re.search(rf"{NAME}: 1\d\d,\d\d\d, ", said.text))  # the downloader's lines have a total
        server.released.set()
    assert [each.result() for each in outcomes] == [cached, cached]


def test_those_who_wait_share_a_failure_instead_of_each_repeating_it(server, cached, said):
    server.faults, server.files[NAME] = ["silent"], None
    with ThreadPoolExecutor() as pool:
        outcomes = [pool.submit(fetch, cached) for _ in range(3)]
        wait_until(lambda: said.text.count("Waiting") == 2)
        server.released.set()
    assert all("HTTP 404" in str(each.exception()) for each in outcomes)
    assert len(server.requests) == 1
