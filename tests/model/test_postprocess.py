from dataclasses import replace

import pytest
import torch
from torchvision.ops import nms

from efficientdet.model.anchors import decode_boxes, encode_boxes
from efficientdet.model.heads import HeadOutputs
from efficientdet.model.postprocess import box_voting, postprocess
from efficientdet.model.spec import ModelSpec
from tests.model.samples import STANDARD, grid_anchors, random_boxes

SIZE, GRIDS = (64, 64), ((8, 8), (4, 4), (2, 2), (1, 1), (1, 1))
SPEC = ModelSpec.standard(0, "abc")


def noise(seed):
    torch.manual_seed(seed)
    return HeadOutputs(torch.randn(1, 774, 3), 0.2 * torch.randn(1, 774, 4), STANDARD, SIZE, GRIDS)


def test_decoding_undoes_encoding():
    anchors, boxes = grid_anchors(SIZE).boxes, random_boxes([774], SIZE)[0][0]
    torch.testing.assert_close(decode_boxes(encode_boxes(boxes, anchors), anchors), boxes, rtol=0, atol=1e-3)


@pytest.mark.parametrize(("seed", "limit", "overlap"), [(0, 100, 0.5), (1, 10, 0.05), (2, 3000, 0.7)])
def test_the_shortcuts_equal_plain_nms_class_by_class(seed, limit, overlap):
    predictions = noise(seed)
    boxes = decode_boxes(predictions.deltas[0], predictions.anchors.boxes).clamp(0, 64)
    scores = predictions.logits[0].sigmoid()
    kept = [
        (float(scores[i, label]), label, i)
        for label in range(3)
        for i in nms(boxes, scores[:, label], overlap).tolist()
    ]
    _, labels, places = zip(*sorted(kept, reverse=True)[:limit], strict=True)
    (found,) = postprocess(predictions, replace(SPEC, max_detections=limit, nms_threshold=overlap))
    assert found["labels"].tolist() == list(labels)
    torch.testing.assert_close(found["boxes"], boxes[list(places)])


def test_unnamed_slots_low_scores_and_nan_are_never_reported():
    predictions = noise(0)
    assert set(postprocess(predictions, replace(SPEC, classes=("a", "", "c")))[0]["labels"].tolist()) == {0, 2}
    assert postprocess(predictions, SPEC, 0.9999)[0]["boxes"].shape == (0, 4)
    assert len(postprocess(predictions._replace(deltas=predictions.deltas * torch.nan), SPEC)[0]["boxes"]) == 0


def test_reduced_precision_is_decoded_in_fp32():
    predictions = noise(0)
    with torch.autocast("cpu", torch.bfloat16):
        (found,) = postprocess(predictions._replace(deltas=predictions.deltas.bfloat16()), SPEC)
    (expected,) = postprocess(predictions._replace(deltas=predictions.deltas.bfloat16().float()), SPEC)
    assert torch.equal(found["boxes"], expected["boxes"])


def test_voting_moves_a_box_towards_its_own_class_by_score_and_overlap():
    boxes = torch.tensor([[0.0, 0, 10, 10], [0, 0, 10, 12.5], [1, 1, 11, 11], [6, 6, 16, 16], [0, 0, 1, 1]])
    scores, labels = torch.tensor([0.801, 0.401, 0.401, 0.401, 0.0]), torch.tensor([0, 0, 1, 0, 0])
    moved = box_voting(boxes[:1], labels[:1], boxes, scores, labels, replace(SPEC, box_voting=True))
    own, other = (1 - 0.6) * 0.8**2, (0.8 - 0.6) * 0.4**2
    assert moved[0].tolist() == pytest.approx([0, 0, 10, (10 * own + 12.5 * other) / (own + other)], abs=1e-3)


def test_voting_changes_only_places_and_does_not_depend_on_the_threshold():
    spec, predictions = replace(SPEC, box_voting=True), noise(0)
    (plain,), (every,), (sure,) = (
        postprocess(predictions, SPEC),
        postprocess(predictions, spec),
        postprocess(predictions, spec, 0.9),
    )
    assert torch.equal(plain["scores"], every["scores"]) and not torch.equal(plain["boxes"], every["boxes"])
    torch.testing.assert_close(sure["boxes"], every["boxes"][: len(sure["boxes"])])
