import math

import pytest
import torch

from tests.training.in_processes import epoch_schedule


@pytest.mark.parametrize("stage_start", [0, 30])
@pytest.mark.parametrize("recipe", ["default", "paper"])
def test_each_stage_warms_up_from_zero_to_the_peak_and_decays_to_zero(recipe, stage_start):
    scheduler = epoch_schedule(stage_start=stage_start, recipe=recipe, lr=2.0, num_epochs=100, warmup_epochs=2)
    rates = [scheduler.get_lr(step / 4) for step in range(4 * stage_start, 401)]
    warmup, decay = rates[:9], rates[8:]
    assert warmup == sorted(set(warmup)) and decay == sorted(decay, reverse=True)
    assert (rates[0], max(rates), rates[-1]) == pytest.approx((0, 2, 0), abs=0.01)


def test_the_papers_schedule_is_torchs_cosine_annealing():
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=2.0)
    reference = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 20)
    scheduler = epoch_schedule(recipe="paper", lr=2.0, num_epochs=20, warmup_epochs=0)
    for epoch in range(20):
        assert math.isclose(scheduler.get_lr(epoch), reference.get_last_lr()[0])
        optimizer.step()
        reference.step()
