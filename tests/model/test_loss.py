"""The default matcher and loss, compared with brute-force implementations."""

import pytest
import torch
import torch.nn.functional as F
from torchvision.ops import box_iou, generalized_box_iou_loss

from efficientdet.model.anchors import decode_boxes
from efficientdet.model.loss import QualityLoss
from efficientdet.model.matcher import match_topk
from efficientdet.model.spec import AnchorSpec
from tests.model.samples import grid_anchors, random_boxes, relative_error

BARS = AnchorSpec(1.5, (1.0, 2.0), ((3.0, 0.3), (0.3, 3.0)))


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize(("size", "spec"), [((256, 256), AnchorSpec()), ((480, 270), BARS), ((40, 32), AnchorSpec())])
def test_topk_matching_finds_the_same_ious_as_brute_force(size, spec, seed):
    anchors = grid_anchors(size, spec)
    boxes, labels = random_boxes([1] * 40, size, seed)
    targets = match_topk(anchors, boxes, labels, 12)
    all_ious = box_iou(boxes[:, 0], anchors.boxes)
    assert targets.positive.all() and all(len(set(row)) == 12 for row in targets.anchor_idx.tolist())
    actual = all_ious.gather(1, targets.anchor_idx).sort(descending=True).values
    torch.testing.assert_close(actual, all_ious.topk(12).values, rtol=1e-3, atol=1e-6)


def test_among_equal_ious_the_nearest_cells_come_first():
    anchors = grid_anchors((128, 128), AnchorSpec(4, (1.0,), ((1.0, 1.0),)))
    targets = match_topk(anchors, torch.tensor([[[62.0, 62, 66, 66]]]), torch.tensor([[0]]), 4)
    assert sorted(targets.anchor_idx[0].tolist()) == [7 * 16 + 7, 7 * 16 + 8, 8 * 16 + 7, 8 * 16 + 8]


def test_a_shared_anchor_goes_to_the_highest_iou_for_any_chunk_size(monkeypatch):
    anchors = grid_anchors((64, 64))
    boxes, labels = random_boxes([2000, 0], (64, 64))
    targets = match_topk(anchors, boxes, labels, 12)
    anchor_idx = targets.anchor_idx[0]
    positive = targets.positive[0]
    iou = box_iou(boxes[0], anchors.boxes)[torch.arange(2000).repeat_interleave(12), anchor_idx]
    best = torch.zeros(len(anchors.boxes)).scatter_reduce(0, anchor_idx, iou, "amax")
    assert sorted(anchor_idx[positive].tolist()) == anchor_idx.unique().tolist() and not targets.positive[1].any()
    torch.testing.assert_close(iou[positive], best[anchor_idx[positive]], rtol=1e-4, atol=1e-6)
    assert targets.unmatched == (~positive.view(2000, 12).any(1)).sum() > 0
    monkeypatch.setattr("efficientdet.model.matcher.MAX_PAIRS_PER_CHUNK", 100_000)
    torch.testing.assert_close(match_topk(anchors, boxes, labels, 12), targets, rtol=0, atol=0)


def test_rare_classes_get_higher_weights_up_to_a_limit_and_the_mean_weight_is_one():
    counts = torch.tensor([400, 100, 1])
    weights = QualityLoss(counts.tolist()).class_weights
    assert (weights / weights[0]).tolist() == pytest.approx([1, 2, 5])
    assert float((weights * counts).sum()) == pytest.approx(501)


@pytest.mark.parametrize("kernels", ["1", "0"])
def test_the_loss_equals_one_with_dense_targets(kernels, monkeypatch):
    monkeypatch.setenv("EFFICIENTDET_KERNELS", kernels)
    torch.manual_seed(0)
    anchors = grid_anchors((64, 64))
    criterion = QualityLoss([30, 2, 9])
    targets = match_topk(anchors, *random_boxes([5, 0, 2], (64, 64)), 12)
    logits = (torch.randn(3, 774, 3) - 2).requires_grad_()
    deltas = (0.3 * torch.randn(3, 774, 4)).requires_grad_()

    image, pair = targets.positive.nonzero(as_tuple=True)
    anchor_idx = targets.anchor_idx[image, pair]
    label = targets.gt_labels[image, pair]
    gt_boxes = targets.gt_boxes[image, pair]
    predicted = decode_boxes(deltas[image, anchor_idx], anchors.boxes[anchor_idx])
    target_scores = torch.zeros_like(logits)
    weights = logits.sigmoid().square()
    target_scores[image, anchor_idx, label] = box_iou(predicted.detach(), gt_boxes).diagonal() ** 1.5
    weights[image, anchor_idx, label] = criterion.class_weights[label]
    entropy = weights * F.binary_cross_entropy_with_logits(logits, target_scores, reduction="none")
    box = 2 * criterion.class_weights[label] * generalized_box_iou_loss(predicted, gt_boxes)
    expected = (entropy.sum() + box.sum()) / (len(anchor_idx) + 1)

    actual = criterion(logits, deltas, targets).total
    assert relative_error(actual, expected) < 1e-5
    for ours, plain in zip(*(torch.autograd.grad(loss, (logits, deltas)) for loss in (actual, expected)), strict=True):
        assert relative_error(ours, plain) < 1e-4
