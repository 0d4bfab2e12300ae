import logging
import re

import timm
import torch

from efficientdet.model.timm_internals import hide_unexpected_keys_warning
from tests.support import ROOT, TINY_BACKBONE

# Finds `timm.models._x`, also inside a string, and `from timm.models import a, _x`.
PRIVATE_TIMM_NAME = re.compile(r"\btimm(\.\w+)*\._|from timm[\w.]* import (\([^)]*|.*)\b_")


def test_only_one_module_uses_timms_private_names():
    files = [*ROOT.glob("*.py"), *(ROOT / "efficientdet").rglob("*.py"), *(ROOT / "utils").rglob("*.py")]
    users = [file for file in files if PRIVATE_TIMM_NAME.search(file.read_text(encoding="utf-8"))]
    assert users == [ROOT / "efficientdet/model/timm_internals.py"]


def test_timms_warning_about_unexpected_keys_is_hidden_only_inside_the_context(tmp_path, caplog):
    """This fails if timm renames its logger or rewords the warning."""
    torch.save(timm.create_model(TINY_BACKBONE).state_dict(), tmp_path / "imagenet.pth")

    def warns():
        caplog.clear()
        overlay = {"file": str(tmp_path / "imagenet.pth")}
        with caplog.at_level(logging.WARNING):
            timm.create_model(TINY_BACKBONE, features_only=True, pretrained=True, pretrained_cfg_overlay=overlay)
        return "Unexpected keys" in caplog.text

    with hide_unexpected_keys_warning():
        assert not warns()
    assert warns()
