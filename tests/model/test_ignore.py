"""Which scores the loss ignores, seen from its gradient."""

from dataclasses import replace

import pytest
import torch
from torchvision.ops import box_area, box_iou

from efficientdet.common.ground_truth import GroundTruth
from efficientdet.model import ignore
from efficientdet.model.efficientdet import compute_losses
from efficientdet.model.heads import HeadOutputs
from efficientdet.model.loss import CRITERIA, FocalLoss, QualityLoss
from tests.model.samples import STANDARD, grid_anchors, random_boxes

SIZE = (160, 128)
ANCHORS = grid_anchors(SIZE).boxes
GRIDS = tuple((-(-SIZE[0] // 2**level), -(-SIZE[1] // 2**level)) for level in range(3, 8))


@pytest.fixture(params=["0", "1"], ids=["PyTorch", "kernel"])
def both_losses(request, monkeypatch):
    monkeypatch.setenv("EFFICIENTDET_KERNELS", request.param)


def outputs_of(logits):
    return HeadOutputs(logits, torch.zeros(*logits.shape[:2], 4), STANDARD, SIZE, GRIDS)


def random_logits(dtype=torch.float32):
    return (torch.randn(2, len(ANCHORS), 3, generator=torch.Generator().manual_seed(0)) - 1).to(dtype)


def gradient(criterion, logits, ground_truth):
    logits = logits.clone().requires_grad_()
    return torch.autograd.grad(compute_losses(criterion, outputs_of(logits), ground_truth).sum(), logits)[0]


def positives(criterion, boxes, labels):
    """(N, A, K) bool"""
    targets = criterion.assign(outputs_of(random_logits()), boxes, labels)
    image, pair = targets.positive.nonzero().T
    result = torch.zeros(2, len(ANCHORS), 3, dtype=torch.bool)
    result[image, targets.anchor_idx[image, pair], targets.gt_labels[image, pair]] = True
    return result


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_region_hides_the_scores_of_its_class_and_changes_nothing_else(both_losses, monkeypatch, dtype, seed):
    monkeypatch.setattr(ignore, "MAX_PAIRS_PER_CHUNK", 8 * len(ANCHORS))
    criterion = QualityLoss([1, 1, 1])
    plain = GroundTruth(*random_boxes([6, 3], SIZE, seed))
    regions, classes = random_boxes([9, seed], SIZE, seed + 10)
    regions[0, 0], classes[0, 0] = torch.tensor([0, 0, *SIZE]), plain.labels[0, 0]  # It holds a labeled object.
    expected = positives(criterion, regions, classes)
    for image, row in (classes >= 0).nonzero():
        region = regions[image, row, None]
        iou = box_iou(ANCHORS.double(), region.double())[:, 0]
        overlap = iou * (box_area(ANCHORS) + box_area(region)) / (1 + iou)
        expected[image, :, classes[image, row]] |= overlap / box_area(ANCHORS) >= 0.5 - 1e-6
    expected &= ~positives(criterion, plain.boxes, plain.labels)

    logits = random_logits(dtype)
    actual = gradient(criterion, logits, replace(plain, ignore_boxes=regions, ignore_labels=classes))
    assert expected.any() and not actual[expected].any()
    torch.testing.assert_close(actual[~expected], gradient(criterion, logits, plain)[~expected], atol=1e-7, rtol=0.01)


def test_finding_a_difficult_object_that_is_smaller_than_any_anchor_costs_nothing(both_losses):
    criterion = QualityLoss([1, 1, 1])
    boxes, labels = torch.tensor([[[50.0, 50, 58, 58]]] * 2), torch.ones(2, 1, dtype=torch.int64)
    logits = torch.where(positives(criterion, boxes, labels), 5.0, -20.0)
    nothing = GroundTruth(*random_boxes([0, 0], SIZE))
    ignored = replace(nothing, ignore_boxes=boxes, ignore_labels=labels)
    assert compute_losses(criterion, outputs_of(logits), nothing).sum() > 50
    assert compute_losses(criterion, outputs_of(logits), ignored).sum() < 1e-6


def test_the_papers_loss_takes_regions_for_background():
    plain = GroundTruth(*random_boxes([2, 1], SIZE))
    crowded = GroundTruth(plain.boxes, plain.labels, None, *random_boxes([3, 3], SIZE, 1))
    assert torch.equal(gradient(FocalLoss(), random_logits(), crowded), gradient(FocalLoss(), random_logits(), plain))


@pytest.mark.parametrize("loss", CRITERIA)
def test_an_unlabeled_class_is_background_except_where_the_model_finds_it_outside_labeled_objects(both_losses, loss):
    criterion = CRITERIA[loss]([1, 1, 1])
    plain = GroundTruth(*random_boxes([6, 3], SIZE, classes=2))
    logits = random_logits()
    is_found = logits[0, :, 2].sigmoid() > ignore.UNLABELED_SCORE
    is_labeled = positives(criterion, plain.boxes, plain.labels)[0].any(1)
    expected = gradient(criterion, logits, plain)
    expected[0, is_found & ~is_labeled, 2] = 0
    masked = replace(plain, class_mask=torch.tensor([[True, True, False], [True, True, True]]))
    torch.testing.assert_close(gradient(criterion, logits, masked), expected)
    assert (is_found & is_labeled).any() and (is_found & ~is_labeled).any()


def test_ignoring_reads_nothing_from_the_device(monkeypatch):
    monkeypatch.setenv("EFFICIENTDET_KERNELS", "0")
    tensors = *random_boxes([2, 1], SIZE), torch.ones(2, 3, dtype=torch.bool), *random_boxes([3, 0], SIZE, 1)
    outputs = HeadOutputs(random_logits().to("meta"), torch.zeros(2, len(ANCHORS), 4).to("meta"), STANDARD, SIZE, GRIDS)
    ground_truth = GroundTruth(*(tensor.to("meta") for tensor in tensors))  # Reading a meta tensor raises an error.
    assert compute_losses(QualityLoss([1, 1, 1]).to("meta"), outputs, ground_truth).total.is_meta
