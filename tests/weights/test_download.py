import base64
import hashlib
import random
import shutil
import ssl
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from efficientdet.weights import download, model_zoo
from efficientdet.weights.download import DownloadError
from tests.support import environment
from tests.weights.server import SLOW_SECONDS, Server

BODY = random.Random(0).randbytes(300_000)
HASH = hashlib.sha256(BODY).hexdigest()[:8]
NAME = f"weights-{HASH}.pth"
PROBE = None  # no fault for the first request, which only checks that the server responds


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
    return [file.name for file in cached.parent.iterdir() if file.suffix != ".lock"]


def test_a_good_download_is_cached(server, cached):
    server.faults = [PROBE, "redirect"]  # as GitHub's releases do
    assert fetch(cached) == fetch(cached) == cached
    assert (cached.read_bytes(), len(server.requests), left_in_cache(cached)) == (BODY, 3, [NAME])


@pytest.mark.parametrize(
    ("faults", "body", "message"),
    [
        (["cut"] * 4, BODY, "150000 bytes read, 150000 more expected"),
        ([], BODY[::-1], f"hash starts with .*, not {HASH}"),
        ([], None, "HTTP 404"),
        ([503] * 4, BODY, "HTTP 503"),
        (["redirect"] * 11, BODY, "too many redirects"),
        (["stall"], BODY, "timed out"),
        ([], BODY * 2, "not the published file"),
    ],
    ids=["cut off", "wrong hash", "404", "503", "redirect loop", "stalled", "too long"],
)
def test_a_bad_download_leaves_nothing_and_the_next_one_works(server, cached, monkeypatch, faults, body, message):
    server.faults = [PROBE, *faults]
    server.files[NAME] = body
    with monkeypatch.context() as patch, pytest.raises(DownloadError, match=message) as error:
        patch.setattr(download, "READ_TIMEOUT", 1 if "stall" in faults else 60)
        patch.setattr(download, "MAX_BYTES", len(BODY))
        fetch(cached)
    assert f"download {server.url}/{NAME} on another machine, then put it in {cached.parent}" in str(error.value)
    assert left_in_cache(cached) == []
    server.files[NAME] = BODY
    assert fetch(cached).read_bytes() == BODY


def test_a_server_that_hangs_up_on_the_first_request_is_tried_again(server, cached):
    server.faults = ["close"]
    assert fetch(cached).read_bytes() == BODY


def test_a_file_that_declares_too_many_bytes_is_refused_before_they_arrive(server, cached, monkeypatch):
    server.faults = [PROBE, *["cut"] * 4]
    monkeypatch.setattr(download, "MAX_BYTES", len(BODY) - 1)
    with pytest.raises(DownloadError, match="not the published file"):
        fetch(cached)


def test_a_server_that_never_responds_times_out(server, cached):
    server.faults = ["silent"]
    with pytest.raises(DownloadError, match=r"no response in 0\.2 seconds"):
        fetch(cached, 0.2)


def test_a_mirror_that_is_no_url_is_reported(cached, monkeypatch):
    monkeypatch.setenv(model_zoo.MIRROR_VARIABLE, "/mnt/weights")
    with pytest.raises(DownloadError, match="does not start with http"):
        fetch(cached)


@pytest.mark.parametrize("fault", ["cut", "close", 429, 500, 503])
def test_a_transient_failure_is_retried_with_a_backoff(server, cached, waits, fault):
    server.faults = [PROBE, fault, fault, fault, "redirect"]
    assert (fetch(cached).read_bytes(), waits) == (BODY, [1, 2])


@pytest.mark.parametrize(
    ("header", "seconds"),
    [
        ("7", [7]),
        ("86400", [20]),
        ("Fri, 01 Jan 2100 00:00:00 GMT", [20]),
        ("Sat, 01 Jan 2000 00:00:00 GMT", []),
        ("soon", []),
        ("Fri, 01 Jan 99999 00:00:00 GMT", []),
    ],
)
def test_retry_after_is_followed_within_a_limit(server, cached, waits, header, seconds):
    server.faults = [PROBE, 429]
    server.retry_after = header
    assert (fetch(cached).read_bytes(), waits) == (BODY, seconds)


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
    server.faults = ["stall"] * 3  # A probe has no body, so it does not stall.
    pair = [start_download(server, cached, connect_timeout=60) for _ in range(2)]
    first_words = sorted(process.stdout.readline().split(" ")[0] for process in pair)
    existed_too_early = cached.exists()
    server.released.set()
    for process in pair:
        process.communicate(timeout=60)
    assert (first_words, [process.returncode for process in pair]) == (["Downloading", "Waiting"], [0, 0])
    assert (len(server.requests), cached.read_bytes(), existed_too_early) == (3, BODY, False)  # two of them probes


def test_without_a_network_no_process_waits_for_another(server, cached, logs):
    server.faults = ["silent"] * 3
    with ThreadPoolExecutor() as pool:
        futures = [pool.submit(fetch, cached, 1.2) for _ in range(3)]
    assert all("no response" in str(future.exception()) for future in futures)
    assert "Waiting" not in logs.text


@pytest.mark.parametrize("scheme", ["http://", ""])
def test_the_systems_proxy_is_used_with_its_login(server, cached, no_network, monkeypatch, scheme):
    monkeypatch.setenv(model_zoo.MIRROR_VARIABLE, no_network)
    monkeypatch.setenv("http_proxy", f"{scheme}ann:p%40ss@127.0.0.1:{server.server_port}")
    with pytest.raises(DownloadError, match="refused"):  # no_proxy lists the host
        fetch(cached)
    monkeypatch.setenv("no_proxy", "")
    assert fetch(cached).read_bytes() == BODY
    assert server.requests[-1] == f"{no_network}/{NAME}"
    assert base64.b64decode(server.proxy_login.removeprefix("Basic ")) == b"ann:p@ss"


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_the_systems_certificates_decide_which_server_is_trusted(cached, tmp_path, monkeypatch):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=mirror"
    options = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run([*command.split(), *options], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    mirror = Server()
    mirror.socket = context.wrap_socket(mirror.socket, server_side=True)
    mirror.files[NAME] = BODY
    monkeypatch.setenv(model_zoo.MIRROR_VARIABLE, mirror.url.replace("http", "https"))
    with mirror:
        with pytest.raises(DownloadError, match="certificate verify failed"):
            fetch(cached)
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        assert fetch(cached).read_bytes() == BODY
