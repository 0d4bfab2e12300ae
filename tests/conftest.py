import os
import tempfile

import pytest

# Tests never touch the user's cache. A parent test process hands its folder down to the processes that it starts.
_CACHE = tempfile.TemporaryDirectory(prefix="efficientdet-tests-")
os.environ["EFFICIENTDET_CACHE"] = _CACHE.name


@pytest.fixture(scope="session")
def shared():
    """The folder of real datasets and references beside the checkout."""
    from tests.support import ROOT

    folder = ROOT.parent / "shared"
    if not folder.is_dir():
        pytest.skip("needs ../shared, with the real datasets")
    return folder
