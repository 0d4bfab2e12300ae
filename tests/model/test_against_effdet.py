"""effdet is the oracle for the anchors, the paper's targets and the paper's loss.

Intended differences: our boxes are xyxy and our labels count from 0; an image keeps more than 100 boxes; and the input
size need not be a multiple of 128.
"""

import pytest
import torch
from effdet import get_efficientdet_config
from effdet.anchors import AnchorLabeler, Anchors
from effdet.loss import DetectionLoss

from efficientdet.config.sizes import SIZES
from efficientdet.model.anchors import encode_boxes
from efficientdet.model.loss import FocalLoss
from efficientdet.model.matcher import match_by_threshold
from efficientdet.model.spec import AnchorSpec
from tests.model.samples import grid_anchors, random_boxes, relative_error

XYXY_TO_YXYX = [1, 0, 3, 2]
SIZE = (256, 128)


def effdet_config(name, size):
    config = get_efficientdet_config(f"tf_efficientdet_{name.lower()}")
    config.update(image_size=size[::-1], num_classes=3)
    return config


@pytest.mark.parametrize(
    ("model", "size"),
    [("d0", (512, 512)), ("d1", (640, 384)), ("d7", (256, 256)), ("d7x", (512, 256)), ("lite0", (320, 448))],
)
def test_anchors(model, size):
    model_size = SIZES[model]
    ours = grid_anchors(size, AnchorSpec(model_size.anchor_scale), model_size.num_levels).boxes
    theirs = Anchors.from_config(effdet_config(model_size.name, size)).boxes[:, XYXY_TO_YXYX]
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-3)


def effdet_targets(boxes, labels):
    labeler = AnchorLabeler(Anchors.from_config(effdet_config("d0", SIZE)), 3)
    return labeler.batch_label_anchors(boxes[..., XYXY_TO_YXYX], torch.where(labels < 0, -1, labels + 1))


def effdet_anchors():
    """Rounding decides between anchors with equal IoU, so both implementations must get identical anchors."""
    return grid_anchors(SIZE)._replace(boxes=Anchors.from_config(effdet_config("d0", SIZE)).boxes[:, XYXY_TO_YXYX])


@pytest.mark.parametrize("seed", range(4))
def test_targets(seed, monkeypatch):
    monkeypatch.setattr("efficientdet.model.matcher.MAX_PAIRS_PER_CHUNK", 100_000)
    boxes, labels = random_boxes([12, 0, 1, 40], SIZE, seed)
    ours = match_by_threshold(effdet_anchors(), boxes, labels)
    classes, deltas, positives = effdet_targets(boxes, labels)
    assert torch.equal(torch.where(ours.positive, ours.gt_labels, -1), torch.cat([c.flatten(1) for c in classes], 1))
    assert ours.positive.sum(1).tolist() == positives.tolist()
    encoded = encode_boxes(ours.gt_boxes, ours.anchors) * ours.positive[..., None]
    torch.testing.assert_close(encoded, torch.cat([d.reshape(4, -1, 4) for d in deltas], 1), rtol=0, atol=1e-4)


@pytest.mark.parametrize("kernels", ["1", "0"])
@pytest.mark.parametrize("counts", [[5, 0, 17], [0, 0]])
def test_focal_loss_and_its_gradient(counts, kernels, monkeypatch):
    monkeypatch.setenv("EFFICIENTDET_KERNELS", kernels)
    torch.manual_seed(0)
    boxes, labels = random_boxes(counts, SIZE)
    grids = [(SIZE[1] >> level, SIZE[0] >> level) for level in range(3, 8)]
    logits = [(2 * torch.randn(len(counts), 27, *grid) - 3).requires_grad_() for grid in grids]
    deltas = [(0.3 * torch.randn(len(counts), 36, *grid)).requires_grad_() for grid in grids]
    theirs = DetectionLoss(effdet_config("d0", SIZE))(logits, deltas, *effdet_targets(boxes, labels))[0]

    def flat(levels, width):
        return torch.cat([level.permute(0, 2, 3, 1).reshape(len(counts), -1, width) for level in levels], 1)

    ours = FocalLoss()(flat(logits, 3), flat(deltas, 4), match_by_threshold(effdet_anchors(), boxes, labels)).total
    assert relative_error(ours, theirs) < 1e-5
    actual, expected = (
        torch.cat([g.flatten() for g in torch.autograd.grad(loss, logits + deltas)]) for loss in (ours, theirs)
    )
    assert relative_error(actual, expected) < 1e-4
