"""The network, the settings and the place from which a run begins or carries on."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from efficientdet.checking.boxes import adapted_spec
from efficientdet.checking.findings import sided_classes
from efficientdet.config.settings import Settings
from efficientdet.console import log
from efficientdet.data.index import DatasetIndex
from efficientdet.data.presets import mosaic_share
from efficientdet.errors import InputError
from efficientdet.model.network import EfficientDet
from efficientdet.model.spec import ModelSpec
from efficientdet.training import recipe
from efficientdet.training.plan import Plan
from efficientdet.training.state import State
from efficientdet.training.world import World
from efficientdet.weights.checkpoint import Checkpoint
from efficientdet.weights.starting_point import starting_point


@dataclass(frozen=True)
class Beginning:
    network: EfficientDet
    settings: Settings  # with nothing about the model or the training left open
    state: State
    facts: dict[str, Any]  # for last.pth


def begin(plan: Plan, index: DatasetIndex) -> Beginning:
    fingerprints = _fingerprints(index)
    images, settings = len(index.splits["train"]), plan.settings
    if plan.previous is None:
        torch.manual_seed(settings.seed)
        start = starting_point(settings, index.classes, index.category_ids, lambda spec: _fitted(spec, settings, index))
        network, origin = start.network, start.origin
        state = State(step=plan.carried[1], epoch=plan.carried[0], stage_start=plan.carried[0])
        if settings.head_only and origin != "detector":
            log.warning("--head_only freezes a BiFPN that has never been trained. Use it with COCO weights or -w.")
    else:
        assert plan.previous.training is not None
        origin, state = plan.previous.training["origin"], State.from_dict(plan.previous.training["state"])
        _notice_changed_data(plan.previous, index, fingerprints, state)
        network = replace(plan.previous, spec=plan.previous.spec.overridden_by(settings)).network()
        if plan.new_stage:
            state.start_stage(images)
        log.info("Resuming %s at step %d, in epoch %d.", plan.folder, state.step, state.epoch + 1)
    if plan.previous is None or plan.new_stage:
        mosaic = mosaic_share(index.splits["train"], network.spec.image_size)
        settings = recipe.resolve(settings, images, origin, state.stage_start, mosaic)
    if settings.flip and (sided := sided_classes(index.classes)):
        log.warning("A flipped image would swap the classes %s, but keeps its labels. Set --flip 0.", sided)
    return Beginning(
        network, _with_spec(settings, network.spec), state, {"origin": origin, "data": fingerprints, "images": images}
    )


def _fingerprints(index: DatasetIndex) -> dict[str, str]:
    return {name: index.splits[name].fingerprint() for name in ("train", "val")}


def require_same_data(start: Beginning, index: DatasetIndex, world: World) -> None:
    if world.size > 1 and not all(same := world.collect(_fingerprints(index) == start.facts["data"])):
        raise InputError(
            f"Process {same.index(False)} sees another dataset than process 0. Give each machine the same copy."
        )


def _fitted(spec: ModelSpec, settings: Settings, index: DatasetIndex) -> ModelSpec:
    fitted = adapted_spec(spec, settings, index.splits["train"])
    if fitted.anchors != spec.anchors:
        ratios = ", ".join(f"{width:g}x{height:g}" for width, height in fitted.anchors.ratios)
        log.info(
            "Anchors fitted to the boxes: scale %g (was %g), ratios %s.",
            fitted.anchors.scale,
            spec.anchors.scale,
            ratios,
        )
    most = max(int(np.diff(split.offsets).max()) for split in index.splits.values())
    if settings.max_detections is None and most > fitted.max_detections:
        fitted = replace(fitted, max_detections=100 * math.ceil(1.5 * most / 100))
        log.info("An image has %d objects, so max_detections is %d.", most, fitted.max_detections)
    voting = settings.recipe == "default"
    overlap = recipe.NMS_WITH_VOTING if voting and settings.nms_threshold is None else fitted.nms_threshold
    return replace(fitted, white_level=index.white_level, box_voting=voting, nms_threshold=overlap)


def _with_spec(settings: Settings, spec: ModelSpec) -> Settings:
    same = ("compound_coef", "backbone", "image_size", "mean", "std", "max_detections", "nms_threshold")
    return replace(
        settings, **{key: getattr(spec, key) for key in same},
        anchor_scale=spec.anchors.scale, anchors_scales=spec.anchors.scales, anchors_ratios=spec.anchors.ratios,
    )  # fmt: skip


def _notice_changed_data(previous: Checkpoint, index: DatasetIndex, fingerprints: dict[str, str], state: State) -> None:
    assert previous.training is not None
    if index.classes != previous.spec.classes:
        raise InputError(
            f"The dataset's classes have changed since this run began: {list(previous.spec.classes)} are now "
            f"{list(index.classes)}. Start a new run from its weights with -w."
        )
    if previous.training["data"]["train"] != fingerprints["train"]:
        log.warning("The training data has changed since the last save. The run carries on with the new data.")
    if previous.training["data"]["val"] != fingerprints["val"]:
        log.warning("The validation data has changed since the last save, so the best AP and patience start again.")
        state.best_ap = state.best_epoch = state.ap_to_beat = None
        state.validations_without_gain = 0
