"""A training run, from the project to the detector. `train` tells the whole story."""

import math
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import torch

from efficientdet.checking.findings import report_quick_check
from efficientdet.config.settings import Settings
from efficientdet.console import log
from efficientdet.data.cache import readable
from efficientdet.data.dataset import CocoDataset
from efficientdet.data.index import DatasetIndex
from efficientdet.data.loader import Loader, in_order
from efficientdet.data.loading import open_dataset
from efficientdet.data.presets import augmenter_for
from efficientdet.data.transforms import Normalizer, Resizer
from efficientdet.model.network import EfficientDet
from efficientdet.model.spec import ModelSpec
from efficientdet.training import hardware, recipe
from efficientdet.training.agreement import Mode
from efficientdet.training.beginning import begin, require_same_data
from efficientdet.training.ending import already_finished, conclude
from efficientdet.training.loop import Loop, OnValidation
from efficientdet.training.plan import Order, Plan, require_free
from efficientdet.training.preparation import calibrate_new_norms, freeze
from efficientdet.training.records import Records
from efficientdet.training.run_folder import Run, exclusive, new_run_folder
from efficientdet.training.schedule import Schedule
from efficientdet.training.step import Stepper
from efficientdet.training.validation import Validator
from efficientdet.training.world import World


def train(order: Order, plan: Plan, world: World, stack: ExitStack, on_validation: OnValidation | None = None) -> Run:
    """One process's part. `stack` closes the loaders and the run folder."""
    if (run := already_finished(plan)) is not None:
        return run
    index = open_dataset(plan.settings)
    start = world.from_main(lambda: begin(plan, index))  # the network, pretrained or resumed, and the recipe
    require_same_data(start, index, world)
    network, state, images = start.network, start.state, len(index.splits["train"])
    device, settings = hardware.claim(start.settings, world)
    stack.enter_context(hardware.memory_faults_explained(settings))
    report_quick_check(index, network.spec)
    train_set, val_set = _datasets(index, network.spec, settings)
    world.collect(None)  # a long wait for another machine's cache must not fall on the first step
    log.info("%s\n%s", _describe_model(network), recipe.describe(settings, images))
    log.info("%s", hardware.describe(settings, device, world))

    freeze(network.to(device), settings, recipe.norm_momentum(settings, images))
    if plan.previous is None:
        _calibrate(network, train_set, settings, device)
    # The model with its loss, inside CustomDataParallel.
    stepper = Stepper(network, settings, device, world, train_set.split.class_counts().tolist())
    if plan.previous is not None and plan.previous.training is not None:
        stepper.load_state_dict(plan.previous.training["stepper"], plan.previous.model, plan.new_stage)

    folder = plan.folder or world.from_main(lambda: _claim_folder(settings, stack))
    records = Records(folder, plan, start.settings, stepper, state, start.facts) if world.is_main else None
    if records:
        stack.callback(records.close)
    loader, val_loader = (
        stack.enter_context(Loader(s, device, settings.num_workers or 0)) for s in (train_set, val_set)
    )
    # On a CPU, validation in fp32 costs little, and gives the very AP that `eval` will.
    mode = Mode(device, "fp32" if device.type == "cpu" and plan.settings.precision == "auto" else settings.precision)
    per_pass = math.ceil(settings.batch_size / (world.size * settings.accumulate))
    validator = Validator(val_set, val_loader, stepper.criterion, per_pass, mode, world)
    schedule = Schedule(settings, images, world, state.stage_start)
    deadline = order.began + (settings.max_time or math.inf)
    loop = Loop(
        settings, world, train_set.split, schedule, loader, stepper, validator, state, records, deadline, on_validation
    )
    return conclude(loop.fit(), folder, state, settings, records.events if records else folder)


def _datasets(index: DatasetIndex, spec: ModelSpec, settings: Settings) -> tuple[CocoDataset, CocoDataset]:
    index, resizer = replace(index, white_level=spec.white_level), Resizer(spec.image_size, spec.mean)
    augmenter = augmenter_for(settings, index.splits["train"], spec.image_size, spec.mean)
    train_set = CocoDataset(index, "train", augmenter=augmenter, resizer=resizer, seed=settings.seed)
    val_set = CocoDataset(index, "val", resizer=resizer)
    places = dict.fromkeys(each.pixels.keep(settings.cache, settings.cache_dir) for each in (train_set, val_set))
    size = readable(train_set.pixels.byte_count + val_set.pixels.byte_count)
    log.info(
        "Data: %s layout, %d classes, %s images to train on and %s to validate on; cache: %s (%s)",
        index.layout, len(index.classes), f"{len(train_set):,}", f"{len(val_set):,}", " and ".join(places), size,
    )  # fmt: skip
    return train_set, val_set


def _describe_model(network: EfficientDet) -> str:
    spec, parameters = network.spec, sum(parameter.numel() for parameter in network.parameters())
    width, height = spec.image_size
    return f"Model: {spec.size.name} on {spec.backbone} at {width}x{height}, {parameters / 1e6:.1f} million parameters"


def _calibrate(network: EfficientDet, dataset: CocoDataset, settings: Settings, device: torch.device) -> None:
    """Every process uses the same few images, so that the result does not depend on their number."""
    normalizer = Normalizer(network.spec.mean, network.spec.std)
    chosen = range(0, len(dataset), math.ceil(len(dataset) / 32))
    batches = Loader(dataset, device).batches(in_order(chosen, min(max(settings.batch_size, 2), 8)))
    calibrate_new_norms(network, (normalizer(batch.images) for batch in batches))


def _claim_folder(settings: Settings, stack: ExitStack) -> Path:
    folder = settings.output or new_run_folder(settings.runs_folder)
    stack.enter_context(exclusive(folder))
    require_free(folder)  # another run may have come and gone since the plan was made
    return folder
