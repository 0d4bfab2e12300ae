from dataclasses import replace

import pytest
import torch

from efficientdet.model.padded_postprocess import padded_detections, portable_topk
from efficientdet.model.postprocess import box_voting, select_detections
from efficientdet.model.spec import ModelSpec
from tests.model.samples import LargestTensor


@pytest.mark.parametrize("k", [1, 3839, 3840, 9000])
def test_topk_in_rounds_equals_topk(k):
    x = torch.randperm(18000, generator=torch.Generator().manual_seed(k)).view(2, -1).float()
    torch.testing.assert_close(portable_topk(x, k), tuple(x.topk(k)))


@pytest.mark.parametrize(("input_side", "box_side"), [(512, 8), (512, 300), (1536, 1400)])
@pytest.mark.parametrize("best_score", [0.02, 1.0])
def test_box_voting_works_in_pure_fp16(input_side, box_side, best_score):
    torch.manual_seed(0)
    spec = replace(ModelSpec.standard(0, "a"), image_size=(input_side, input_side), box_voting=True)
    boxes = torch.tensor([20.0, 20, 20 + box_side, 20 + box_side]) + 0.01 * box_side * torch.randn(1000, 4)
    scores = torch.linspace(best_score, 0, 1000)
    labels = torch.zeros(1000, dtype=torch.int64)
    full, half = (box_voting(x[:1], labels[:1], x, scores.to(x.dtype), labels, spec) for x in (boxes, boxes.half()))
    torch.testing.assert_close(half.float(), full, rtol=0.003, atol=0.05)


def test_a_graph_with_a_high_limit_votes_in_parts_and_gives_the_same_boxes():
    torch.manual_seed(0)
    spec = replace(ModelSpec.standard(0, "ab"), box_voting=True, max_detections=1500)
    corners = (400 * torch.rand(1, 2000, 2)).repeat(1, 3, 1)
    boxes = torch.cat([corners, corners + 20], 2) + 2 * torch.rand(1, 6000, 4)
    candidates = boxes, torch.linspace(0.9, 0.1, 6000)[None], torch.randint(2, (1, 6000))
    with LargestTensor() as largest:
        padded_boxes, _, _, count = padded_detections(*candidates, spec)
    assert count == 1500 and largest.numel <= 2**21
    torch.testing.assert_close(padded_boxes[0], select_detections(*candidates, spec)[0]["boxes"], rtol=0, atol=1e-3)
