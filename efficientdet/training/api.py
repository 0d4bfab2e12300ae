"""The ways into training, from Python and from the command line."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch.distributed as dist

from efficientdet.config.settings import Settings, parse_settings
from efficientdet.console import log, show_messages
from efficientdet.errors import InputError
from efficientdet.model.loss import CRITERIA
from efficientdet.model.with_loss import ModelWithLoss
from efficientdet.training import assembly, hardware
from efficientdet.training.launcher import launch
from efficientdet.training.loop import OnValidation
from efficientdet.training.plan import Order, Plan, make_plan
from efficientdet.training.run_folder import Run
from efficientdet.training.world import World, current_world, launched_world
from efficientdet.weights.checkpoint import Checkpoint, save_checkpoint
from efficientdet.weights.starting_point import starting_point


def train(project: str | Path | None = None, **settings: Any) -> Run:
    """Train or resume. `project` is as for `-p`, and `settings` have the names of the flags."""
    show_messages()
    return carry_out(Order.of(project, settings))


def carry_out(order: Order, on_validation: OnValidation | None = None) -> Run:
    """`on_validation` gets each line of metrics.jsonl once it is saved. It needs a run of one process."""
    if launched_world() is not None:
        joined_here = not dist.is_initialized()
        run = _take_part(order, current_world(hardware.device_name(Settings(**order.everything))))
        if joined_here:
            dist.destroy_process_group()
        return run
    with ExitStack() as stack:
        plan = make_plan(order, stack)
        if (count := hardware.process_count(plan.settings)) == 1:
            return _train(order, plan, World(), stack, on_validation)
    if plan.is_copy:  # the copy has been made, so the processes resume that
        order = replace(order, everything=order.everything | {"resume": plan.folder})
    return launch(count, hardware.device_name(plan.settings), partial(_take_part, order))


def _take_part(order: Order, world: World) -> Run:
    with hardware.quiet_unless_main(world), ExitStack() as stack:
        return _train(order, world.from_main(lambda: make_plan(order, stack)), world, stack)


def _train(order: Order, plan: Plan, world: World, stack: ExitStack, on_validation: OnValidation | None = None) -> Run:
    for notice in plan.notices:
        log.info("%s", notice)
    return assembly.train(order, plan, world, stack, on_validation)


def create_model(
    classes: Sequence[str], category_ids: Sequence[int | str] | None = None, **settings: Any
) -> ModelWithLoss:
    """A network with its loss, for your own loop. `settings` are train's for the model, and `recipe` for the loss.

    `model(images, boxes, labels)` gives the losses, and `model(images)` each image's detections.
    """
    chosen = Settings(**parse_settings(settings))
    ids = tuple(range(1, len(classes) + 1) if category_ids is None else category_ids)
    if isinstance(classes, str) or not len(classes):
        raise InputError(f"classes must be a list of names, not {classes!r:.80}.")
    if len(ids) != len(classes):
        raise InputError(f"There are {len(classes)} classes but {len(ids)} category_ids. Give one for each.")
    return ModelWithLoss(
        starting_point(chosen, tuple(classes), ids).network, CRITERIA[chosen.recipe]([1] * len(classes))
    )


def save(model: Any, path: str | Path) -> None:
    """Write a model from `create_model`, wrapped or not, as a checkpoint for `load`, `eval`, `predict` and `export`."""
    try:
        save_checkpoint(Path(path), Checkpoint(model.network.spec, model.network.state_dict()))
    except OSError as error:
        raise InputError(f"{path}: cannot be written ({error.strerror}).") from error
