import logging
import socket
import time
from types import SimpleNamespace

import pytest
import torch
from huggingface_hub import constants
from huggingface_hub.utils import _http as hub_http
from urllib3.util import retry

from efficientdet.common.console import log
from tests.weights.other_projects import effdet_network, yaed_weights
from tests.weights.server import Server


@pytest.fixture(autouse=True)
def no_network(monkeypatch, tmp_path):
    """Both sources of weights are a closed port, and their caches are empty. Returns that port's URL."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        for name in ("EFFICIENTDET_WEIGHTS_URL", "HF_ENDPOINT"):
            monkeypatch.setenv(name, url)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        point_hub_at(monkeypatch, url)
        yield url


@pytest.fixture(autouse=True)
def waits(monkeypatch):
    """The seconds that urllib3 and huggingface_hub would have waited before each retry."""
    seconds = []
    for module in (retry, hub_http):
        monkeypatch.setattr(module, "time", SimpleNamespace(**vars(time) | {"sleep": seconds.append}))
    return seconds


def point_hub_at(monkeypatch, url):
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")


@pytest.fixture
def server(monkeypatch, no_network):
    """A local server that replaces both effdet's release and the Hugging Face Hub."""
    with Server() as running:
        monkeypatch.setenv("EFFICIENTDET_WEIGHTS_URL", running.url)
        point_hub_at(monkeypatch, running.url)
        yield running


@pytest.fixture
def logs(caplog, monkeypatch):
    """Captures the library's log messages."""
    monkeypatch.setattr(log, "propagate", False)
    monkeypatch.setattr(log, "handlers", [caplog.handler])
    with caplog.at_level(logging.INFO, log.name):
        yield caplog


@pytest.fixture(scope="session")
def coco_network():
    """effdet's D0 with 90 classes, as the published file has."""
    return effdet_network("tf_efficientdet_d0", 90)


@pytest.fixture(scope="session")
def coco_file(coco_network, tmp_path_factory):
    path = tmp_path_factory.mktemp("effdet") / "tf_efficientdet_d0.pth"
    torch.save(coco_network.state_dict(), path)
    return path


@pytest.fixture(scope="session")
def yaed_coco_file(tmp_path_factory):
    """In the format of torch 1.4, with which YAED's weights were released."""
    path = tmp_path_factory.mktemp("yaed") / "efficientdet-d0.pth"
    torch.save(yaed_weights(0, 90), path, _use_new_zipfile_serialization=False)
    return path
