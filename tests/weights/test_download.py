import hashlib
import random
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from efficientdet.common import console
from efficientdet.weights import download, model_zoo, retry
from efficientdet.weights.retry import DownloadError
from tests.support import environment
from tests.weights.server import SLOW_SECONDS

BODY = random.Random(0).randbytes(300_000)
HASH = hashlib.sha256(BODY).hexdigest()[:8]
NAME = f"weights-{HASH}.pth"


@pytest.fixture
def cached(server, tmp_path, monkeypatch):
    """The path in the cache of the file that the server offers."""
    monkeypatch.setattr(model_zoo, "COCO_FILES", {"d0": NAME})
    server.files[NAME] = BODY
    return tmp_path / "weights" / NAME


def fetch(cached, connect_timeout=60):
    return model_zoo.download_coco_weights("d0", cached.parent.parent, connect_timeout)


def start_download(server, cached, connect_timeout):
    script = (
        "import logging, pathlib, sys; logging.basicConfig(level='INFO', format='%(message)s', stream=sys.stdout);"
        "from efficientdet.weights.download import download;"
        "download(sys.argv[1], pathlib.Path(sys.argv[2]), sys.argv[3], float(sys.argv[4]))"
    )
    command = [sys.executable, "-c", script, f"{server.url}/{NAME}", str(cached), HASH, str(connect_timeout)]
    return subprocess.Popen(command, env=environment(), stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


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
        (["cut"] * retry.MAX_ATTEMPTS, BODY, "cut off after 150,000 of 300,000 bytes"),
        ([], BODY[::-1], f"hash starts with .*, not {HASH}"),
        ([], None, "HTTP 404"),
        ([503] * retry.MAX_ATTEMPTS, BODY, "HTTP 503"),
        (["redirect"] * (download.MAX_REDIRECTS + 1), BODY, "redirected more than"),
        (["stall"], BODY, "stalled"),
        ([], BODY * 2, "not the published file"),
    ],
    ids=["cut off", "wrong hash", "404", "503", "redirect loop", "stalled", "too long"],
)
def test_a_bad_download_leaves_nothing_and_the_next_one_works(server, cached, monkeypatch, faults, body, message):
    server.faults = list(faults)
    server.files[NAME] = body
    with monkeypatch.context() as patch, pytest.raises(DownloadError, match=message) as error:
        patch.setattr(download, "READ_TIMEOUT", 1 if "stall" in faults else 60)
        patch.setattr(download, "MAX_BYTES", len(BODY))
        fetch(cached)
    assert f"download {server.url}/{NAME} on another machine, then put it in {cached.parent}" in str(error.value)
    assert left_in_cache(cached) == []
    server.files[NAME] = BODY
    assert fetch(cached).read_bytes() == BODY


def test_a_server_that_never_responds_times_out(server, cached):
    server.faults = ["silent"]
    with pytest.raises(DownloadError, match=r"no response in 0\.2 seconds"):
        fetch(cached, 0.2)


def test_a_mirror_that_is_no_url_is_reported(cached, monkeypatch):
    monkeypatch.setenv(model_zoo.MIRROR_VARIABLE, "a folder")
    with pytest.raises(DownloadError, match="unknown url type"):
        fetch(cached)


@pytest.mark.parametrize("fault", ["cut", "close", 429, 500, 503])
def test_a_transient_failure_is_retried_with_a_backoff(server, cached, waits, fault):
    server.faults = [fault, "redirect", fault]
    assert (fetch(cached).read_bytes(), waits) == (BODY, [0.5, 1])


@pytest.mark.parametrize(
    ("header", "seconds"),
    [
        ("7", 7),
        ("86400", retry.MAX_RETRY_AFTER),
        ("Fri, 01 Jan 2100 00:00:00 GMT", retry.MAX_RETRY_AFTER),
        ("Sat, 01 Jan 2000 00:00:00 GMT", 0.5),
        ("soon", 0.5),
    ],
)
def test_retry_after_is_followed_within_a_limit(server, cached, waits, header, seconds):
    server.faults = [429]
    server.retry_after = header
    assert (fetch(cached).read_bytes(), waits) == (BODY, [seconds])


def test_each_redirect_has_its_own_time_limit(server, cached):
    server.faults = ["slow redirect"] * 4
    assert fetch(cached, 3.5 * SLOW_SECONDS).read_bytes() == BODY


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
    pair = [start_download(server, cached, connect_timeout=60) for _ in range(2)]
    first_words = sorted(process.stdout.readline().split(" ")[0] for process in pair)
    existed_too_early = cached.exists()
    server.released.set()
    for process in pair:
        process.communicate(timeout=60)
    assert (first_words, [process.returncode for process in pair]) == (["Downloading", "Waiting"], [0, 0])
    assert (len(server.requests), cached.read_bytes(), existed_too_early) == (1, BODY, False)


def test_a_waiting_process_shows_the_progress(server, cached, logs, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: False)
    monkeypatch.setattr(console, "PROGRESS_LOG_INTERVAL", 0.5)
    server.faults = ["stall"]
    with ThreadPoolExecutor() as pool:
        futures = [pool.submit(fetch, cached) for _ in range(2)]
        wait_until(lambda: re.search(rf"{NAME}: 1\d\d,\d\d\d, ", logs.text))  # the downloader's lines have a total
        server.released.set()
    assert [each.result() for each in futures] == [cached, cached]


def test_waiting_processes_share_a_failure_and_a_later_one_tries_again(server, cached, logs):
    server.faults = ["silent"]
    body = server.files.pop(NAME)
    with ThreadPoolExecutor() as pool:
        futures = [pool.submit(fetch, cached) for _ in range(3)]
        wait_until(lambda: logs.text.count("Waiting") == 2)
        server.released.set()
    assert all("HTTP 404" in str(future.exception()) for future in futures)
    assert len(server.requests) == 1
    server.files[NAME] = body
    assert (fetch(cached).read_bytes(), left_in_cache(cached)) == (BODY, [NAME])
