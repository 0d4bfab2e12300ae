"""The training loop: `Trainer` builds every part of a run, and its `TrainStep` takes a batch to `optimizer.step()`."""

import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, nullcontext
from dataclasses import asdict, replace
from typing import Any, cast

import torch
from torch import Tensor

from efficientdet.common import device as devices
from efficientdet.common.console import Progress, log
from efficientdet.common.process import STOP_SIGNALS, GracefulStop
from efficientdet.config.recipes import CLOSE_MOSAIC_AT
from efficientdet.config.resolved_settings import ResolvedSettings
from efficientdet.data.collate import Batch, dummy_batch
from efficientdet.data.dataloader import BatchLoader, BatchRequest
from efficientdet.data.index.build import list_test_images
from efficientdet.data.index.dataset_index import DatasetIndex
from efficientdet.data.index.run_splits import list_splits
from efficientdet.data.sampler import BatchSampler
from efficientdet.data.tiled_dataset import build_train_set
from efficientdet.data.transforms import Normalizer, Resizer, build_augmenter
from efficientdet.inference.crop_cache import CropCache
from efficientdet.model.batch_norm import batch_norms, running_stats
from efficientdet.model.efficientdet import ModelWithLoss
from efficientdet.training import logger, model_setup, progressive_freezing
from efficientdet.training.diagnostics import (
    MAX_SKIPPED_IN_A_ROW,
    Diagnostics,
    explain_out_of_memory,
    require_cache_for_tiles,
)
from efficientdet.training.ema import ModelEMA
from efficientdet.training.gradient_check import check_gradients
from efficientdet.training.logger import OUT_OF_TIME, TensorBoardWriter
from efficientdet.training.optimizer import LossScaler, build_optimizer, clamp_fusion_weights, load_optimizer_state
from efficientdet.training.parallel.data_parallel import CustomDataParallel, Shard, shard_batch
from efficientdet.training.parallel.distributed import World
from efficientdet.training.run.checkpointer import Checkpointer
from efficientdet.training.run.resume import ResumePlan, RunStart
from efficientdet.training.run.run_folder import Run, create_run_folder
from efficientdet.training.run.train_state import RunningMetrics, StepResult
from efficientdet.training.schedule import EpochSchedule, TimeSchedule
from efficientdet.training.semi_supervised.labeler import PseudoLabeler
from efficientdet.training.semi_supervised.teacher import StopRequested
from efficientdet.training.validator import Validator
from efficientdet.weights.checkpoint import Checkpoint

Callback = Callable[[dict[str, Any]], object]
MicroBatch = tuple[Shard, Batch]  # this rank's part of one forward and backward pass

_STOP_REASONS = (*STOP_SIGNALS, OUT_OF_TIME)


class Trainer:
    """Trains a detector on one device. With several devices, every rank has a Trainer, and DDP connects them.

    Args:
        settings: The settings of the run.
        index: The dataset, with a `train` and a `val` split.
        start: The network to train, and the position in the run.
        world: This process's rank among all processes.
        stack: Closing it stops the loader workers, closes the TensorBoard file and unlocks the run folder.
        plan: The run to create or resume.
        callbacks: Rank 0 calls each of them with each new line of metrics.jsonl.
    """

    writer: TensorBoardWriter | None = None  # Only rank 0 writes files.
    checkpointer: Checkpointer | None = None
    freezer: progressive_freezing.ProgressiveFreezer | None = None
    pseudo_labeler: PseudoLabeler | None = None  # with `unlabeled` or `teacher`
    _batches: Iterator[Batch]  # this rank's micro-batches, in the order of `_batch_requests`

    def __init__(
        self,
        settings: ResolvedSettings,
        index: DatasetIndex,
        start: RunStart,
        world: World,
        stack: ExitStack,
        plan: ResumePlan,
        callbacks: Sequence[Callback] = (),
    ) -> None:
        self.settings = settings
        self.world = world
        self.state = start.state
        self.callbacks = callbacks if world.is_main else ()
        device = torch.device(settings.device)
        self.stop = GracefulStop()
        spec = start.network.spec

        # Data. Images stay uint8 until the normalizer converts them on the device.
        index = replace(index, levels=spec.levels)
        augmenter = build_augmenter(settings.augmentation, spec.image_size, spec.mean, settings.final_augmentation)
        resizer = Resizer(spec.image_size, spec.mean)
        self.normalizer = Normalizer(spec.mean, spec.std).to(device)
        self.train_set = build_train_set(index, spec.tile, augmenter, resizer, settings.seed)  # a CocoDataset
        val_cache = CropCache(index.splits["val"], spec)
        caches = self.train_set.image_cache, val_cache
        cache_modes = [cache.fill(settings.cache, settings.cache_dir) for cache in caches]
        require_cache_for_tiles(caches, cache_modes, settings)
        if start.settings.uses_pseudo_labels:
            saved = None if plan.new_stage else plan.saved.get("pseudo_labeler")
            self.pseudo_labeler = PseudoLabeler(settings, start, index, self.train_set, val_cache, world, saved)
            start = replace(start, splits=self.pseudo_labeler.history)
        epoch_set = self.pseudo_labeler.student_set if self.pseudo_labeler else self.train_set
        world.all_gather(None)  # Wait here for other machines' caches. In the first step, DDP would time out.
        self.sampler = BatchSampler(len(epoch_set), settings.batch_size, settings.seed)
        self.train_loader = stack.enter_context(BatchLoader(epoch_set, device, settings.num_workers))

        # Model. The loss is inside the wrapper, so each device reduces its own outputs to a few numbers.
        self.network = start.network.to(device)
        model_setup.freeze(self.network, settings)
        if not plan.checkpoint:
            model_setup.calibrate_frozen_batch_norms(self.network, self.train_set, self.normalizer, settings)
        criterion = model_setup.build_criterion(settings, self.train_set, plan.saved)
        with_loss = ModelWithLoss(self.network, criterion).to(device)
        check_gradients(with_loss, device, settings.precision, world)
        self.model = CustomDataParallel(with_loss, device, sync_bn=settings.sync_bn, seed=settings.seed)

        # Optimization.
        self.train_step = TrainStep(self.model, self.normalizer, settings, world)
        self.ema = self.train_step.ema
        self.schedule = (TimeSchedule if settings.time_budget else EpochSchedule)(
            settings, start.settings, start.origin, self.state, world, len(epoch_set), val_cache.num_windows
        )
        self._apply_schedule_values()
        if progressive_freezing.applies_to(self.network, settings):
            self.freezer = progressive_freezing.ProgressiveFreezer(self.model)

        # Validation and output.
        self.validator = Validator(val_cache, criterion, settings, world)
        logger.log_dataset(index.layout, self.train_set, val_cache, cache_modes)
        logger.log_setup(settings, world, self.network, self.schedule)
        if plan.checkpoint:
            self.train_step.load_state_dict(plan.saved["stepper"], plan.checkpoint.model, plan.new_stage)
        self.folder = plan.folder or world.broadcast_from_main(lambda: create_run_folder(plan.settings, stack))
        self.diagnostics = Diagnostics(settings, self.state, self.train_set, world.size, self.folder)
        if world.is_main:
            file_names = list_splits(index) | {"test": list_test_images(plan.settings, start.splits)}
            self.checkpointer = Checkpointer(self.folder, plan, start, len(epoch_set), file_names)
            writer = TensorBoardWriter(self.checkpointer.events_folder, plan.saved.get("board"))
            self.writer = stack.enter_context(closing(writer))
        if start.old_best is not None:
            self._rescore_best(start.old_best)

    def train(self) -> Run:
        """Train until the last epoch, the end of the time budget, early stopping or `max_time`, and return the run.

        Raises:
            Interrupted: A signal stopped the run. It was saved first.
            TrainingError: The run diverged, or its files could not be written.
        """
        settings = self.settings
        state = self.state
        num_images = self.sampler.num_images
        images_done = state.epoch * num_images + min(state.images_used, num_images)
        stop_reason = 0
        with self.stop, Progress("Training", self.schedule.total_images(), done=images_done) as progress:
            self.save_checkpoint()
            self._start_loading()
            while not stop_reason and not state.is_finished(self.schedule.max_epochs, settings.es_patience):
                num_lines = len(state.history)
                with explain_out_of_memory(settings):
                    stop_reason = self.train_epoch(progress) or self.finish_epoch()
                for metrics, callback in itertools.product(state.history[num_lines:], self.callbacks):
                    callback(dict(metrics))
            if stop_reason:
                self.save_checkpoint()
            self.world.all_gather(None)  # No rank exits before rank 0 has saved.
        events_folder = self.writer.folder if self.writer else self.folder
        return logger.log_summary(stop_reason, self.folder, events_folder, state, settings.es_patience)

    def train_epoch(self, progress: Progress) -> int:
        """Train on the rest of the current epoch with the `progress` bar, and return the reason to stop, or 0."""
        settings = self.settings
        state = self.state
        for indices, epochs_done in self.sampler.batches(state.epoch, state.images_used):
            if state.budget.is_spent:
                break
            try:
                self._renew_pseudo_labels(self.schedule.progress(epochs_done))
            except StopRequested:
                return max(self.world.all_gather(self.stop.signal_number))
            if self.freezer:
                self.freezer.update(self.schedule.progress(epochs_done))
            step_start = time.perf_counter()
            shards = shard_batch(len(indices), self.world, settings.accumulate)
            micro_batches = [(shard, next(self._batches)) for shard in shards]
            data_seconds = time.perf_counter() - step_start
            lr = self.schedule.get_lr(epochs_done)
            result = self.train_step.run(micro_batches, lr, state.step, self._own_stop_reason)
            seconds = time.perf_counter() - step_start

            state.record_step(result, len(indices), seconds)
            if self.writer:
                self.writer.log_step(state, result, lr, len(indices) / seconds)
            self.diagnostics.after_step(result, indices, data_seconds, self.train_step.sync_seconds, seconds)
            if state.skipped_in_a_row >= MAX_SKIPPED_IN_A_ROW:
                raise self.diagnostics.divergence_error(self.schedule.values.lr)
            if self.schedule.after_step(seconds):
                self._apply_schedule_values()
            if settings.debug and self.world.is_main and state.images_used == len(indices):
                logger.save_debug_images(self.folder, micro_batches[0][1], self.ema.network, self.normalizer, state)
            loss = state.tally.loss / max(state.tally.steps, 1)
            progress.advance(len(indices), f"{self.schedule.progress_note()}, loss {loss:.3f}")
            if result.stop_reason:
                return result.stop_reason
            due_by_steps = settings.save_interval and state.step % settings.save_interval == 0
            if (due_by_steps or time.monotonic() - self._saved_at > settings.save_time) and not state.skipped_in_a_row:
                self.save_checkpoint()
        return 0

    def finish_epoch(self) -> int:
        """Validate and save if that is due, and return the reason to stop the run, or 0."""
        settings = self.settings
        state = self.state
        is_last = state.epoch + 1 == self.schedule.max_epochs or state.budget.is_spent
        if is_last and state.skipped_in_a_row and not state.tally.steps:  # a short run that skipped every step
            raise self.diagnostics.divergence_error(self.schedule.values.lr)
        if not (is_last or self.schedule.is_validation_due()):
            state.next_epoch()
            return 0
        validation_start = time.perf_counter()
        validation = self.validator.validate(self.ema.network, lambda: bool(self.stop.signal_number))
        if validation is None:  # A signal interrupted it. The resumed run starts with this validation.
            return max(self.world.all_gather(self.stop.signal_number))

        state.next_epoch()
        metrics = logger.metrics_line(state, validation)
        state.history.append(metrics)
        state.score_threshold = validation.scores.threshold
        state.class_thresholds = validation.scores.class_thresholds
        is_best = state.record_score(metrics["AP"], settings.es_min_delta)
        logger.log_epoch(metrics, self.schedule.last_epoch, is_best)
        self.diagnostics.after_validation(self.schedule.progress(state.epoch), validation.num_detections)
        state.tally = RunningMetrics()
        if self.writer and self.checkpointer:
            self.writer.log_validation(state.step, validation)
            self.checkpointer.save_validation(self.ema.network, is_best)
        self.schedule.record_time(time.perf_counter() - validation_start)
        if state.is_finished(self.schedule.max_epochs, settings.es_patience) or not state.skipped_in_a_row:
            self.save_checkpoint()
        return 0

    def save_checkpoint(self) -> None:
        """Write last.pth."""
        self.schedule.record_time()
        if self.checkpointer:
            self.checkpointer.save_last(self.ema.network, self.state_dict())
            self.folder = self.checkpointer.folder  # It may have been renamed.
        self._saved_at = time.monotonic()

    def state_dict(self) -> dict[str, Any]:
        """Return what resuming needs, apart from the EMA weights. The keys are part of the checkpoint format."""
        return {
            "state": self.state.state_dict(),
            "stepper": self.train_step.state_dict(),
            "ignore_rules": asdict(self.model.criterion.ignore_rules),
            "board": self.writer.state_dict() if self.writer else None,
            **({"pseudo_labeler": self.pseudo_labeler.state_dict()} if self.pseudo_labeler else {}),
        }

    def _rescore_best(self, best: Checkpoint) -> None:
        """Score `best` on validation data that has changed, so that only better weights replace it."""
        network = replace(best, spec=self.network.spec).network().to(self.settings.device)
        validation = self.validator.validate(network.eval(), lambda: False)
        assert validation is not None
        metrics = logger.metrics_line(self.state, validation)
        self.state.best_ap = self.state.ap_to_beat = metrics["AP"]
        log.info("The best weights, of epoch %s, now score mAP50-95 %.3f.", self.state.best_epoch, self.state.best_ap)
        if self.checkpointer:
            self.checkpointer.rewrite_best(best, validation.scores, metrics)

    def _apply_schedule_values(self) -> None:
        self.ema.decay = self.schedule.values.ema_decay
        for norm in batch_norms(self.network):
            norm.momentum = self.schedule.values.bn_momentum

    def _renew_pseudo_labels(self, progress: float) -> None:
        if self.pseudo_labeler and self.pseudo_labeler.is_due(progress):
            self.train_loader.stop_workers()  # They hold the old pseudo-labels.
            networks = self.network, self.ema.network
            self.pseudo_labeler.start_round(
                progress, self.schedule.planned_epochs, networks, self.writer, lambda: bool(self.stop.signal_number)
            )
            self._start_loading()
            if self.freezer:  # The round may have gone back to earlier weights.
                self.freezer = progressive_freezing.ProgressiveFreezer(self.model)

    def _start_loading(self) -> None:
        self._batches = self.train_loader.batches(self._batch_requests(self.state.epoch, self.state.images_used))

    def _batch_requests(self, first_epoch: int, images_used: int) -> Iterator[BatchRequest]:
        """This rank's micro-batches for the rest of the run, so that the workers prefetch across epochs."""
        for epoch in range(first_epoch, self.schedule.max_epochs):
            for indices, epochs_done in self.sampler.batches(epoch, images_used if epoch == first_epoch else 0):
                mosaic = self.schedule.progress(epochs_done) < CLOSE_MOSAIC_AT
                for shard in shard_batch(len(indices), self.world, self.settings.accumulate):
                    yield BatchRequest(indices[shard.start : shard.stop], epoch, mosaic)

    def _own_stop_reason(self) -> int:
        return self.stop.signal_number or (OUT_OF_TIME if time.time() > self.settings.deadline else 0)


class TrainStep:
    """One update of the weights: the forward and backward passes, the optimizer and the EMA.

    Args:
        model: A `ModelWithLoss` in its wrapper, after `model_setup.freeze`.
        normalizer: Converts the images to the network's input, on the device.
        settings: The settings of the run.
        world: This process's rank among all processes.
    """

    def __init__(
        self, model: CustomDataParallel, normalizer: Normalizer, settings: ResolvedSettings, world: World
    ) -> None:
        self.model = model.train()
        self.network = model.network
        self.normalizer = normalizer
        self.settings = settings
        self.world = world
        self.optimizer = build_optimizer(self.network, settings)
        self.scaler = LossScaler(enabled=settings.precision == "fp16")
        self.ema = ModelEMA(self.network)  # It copies the network, so it comes before compiling.
        model_setup.apply_memory_and_compile_settings(cast(ModelWithLoss, model.module), settings, world.size)
        self.sync_seconds = 0.0  # how long the last step waited for the device
        self._bn_stats = running_stats(self.network)
        self._bn_stats_backup = [buffer.clone() for buffer in self._bn_stats]
        self._parameters = [parameter for parameter in self.network.parameters() if parameter.requires_grad]
        clamps = settings.recipe.clamp_fusion_weights and not settings.head_only
        self._fusion_weights = self.network.bifpn.fusion_weights() if clamps else []

    def run(
        self, micro_batches: Sequence[MicroBatch], lr: float, step: int = 0, stop_reason: Callable[[], int] = lambda: 0
    ) -> StepResult:
        """Update the weights once, with one synchronization between the host and the device.

        If the loss or the gradient is not finite, every rank skips the update. A step that overflows in fp16 is
        repeated with a lower loss scale, so that a short run does not lose its batches to finding the scale.

        Args:
            micro_batches: This rank's part of the batch, on the device. More than one means gradient accumulation.
            lr: The learning rate, before each parameter group's `lr_factor`.
            step: The number of the step, which seeds stochastic depth.
            stop_reason: Returns this rank's reason to stop the run, or 0. The result has that of any rank.
        """
        initial_scale = self.scaler.scale
        result = self._attempt(micro_batches, lr, step, stop_reason)
        while result.overflowed:
            result = self._attempt(micro_batches, lr, step, stop_reason)
        if result.skipped:  # No scale helps this batch, so the next one starts from the same scale.
            self.scaler.scale = initial_scale
        return result

    def _attempt(
        self, micro_batches: Sequence[MicroBatch], lr: float, step: int, stop_reason: Callable[[], int]
    ) -> StepResult:
        torch._foreach_copy_(self._bn_stats_backup, self._bn_stats)
        # The loss is normalized by the positive anchors of the whole batch, which are known only after the backward
        # pass. Until then, this estimate keeps the gradients in a safe range.
        loss_scale = self.scaler.scale / (100 * self.settings.batch_size)
        sums = self.forward_backward(micro_batches, loss_scale, step)
        gradients = [parameter.grad for parameter in self._parameters if parameter.grad is not None]

        # The stop flags are reduced with the sums, so the ranks agree to stop without more communication.
        totals = self.world.all_reduce(torch.cat([torch.stack(list(sums.values())), self._stop_flags(stop_reason())]))
        values = torch.cat([torch.nn.utils.get_total_norm(gradients)[None], totals])
        sync_start = time.perf_counter()
        scaled_norm, *numbers = values.tolist()
        self.sync_seconds = time.perf_counter() - sync_start
        terms = dict(zip(sums, numbers, strict=False))
        stop_flags = numbers[len(sums) :]
        positives, unmatched, boxes = map(terms.pop, ("positives", "unmatched", "boxes"))
        unscale = self.world.size / (loss_scale * (positives + 1))  # DDP averages over ranks, and we want the sum.
        gradient_norm = scaled_norm * unscale

        loss_is_finite = math.isfinite(sum(terms.values()))
        skipped = not (loss_is_finite and math.isfinite(gradient_norm))
        if skipped:
            torch._foreach_copy_(self._bn_stats, self._bn_stats_backup)
        else:
            clip_factor = min(1.0, self.settings.clip_norm / (gradient_norm + 1e-6))
            torch._foreach_mul_(gradients, unscale * clip_factor)
            for group in self.optimizer.param_groups:
                group["lr"] = lr * group["lr_factor"]
            self.optimizer.step()
            clamp_fusion_weights(self._fusion_weights)
            self.ema.update()
            self.scaler.update()
        self.optimizer.zero_grad()
        return StepResult(
            losses={name: value / (positives + 1) for name, value in terms.items()},
            gradient_norm=gradient_norm,
            boxes=int(boxes),
            unmatched=int(unmatched),
            skipped=skipped,
            overflowed=skipped and loss_is_finite and self.scaler.back_off(),
            stop_reason=next((reason for reason, flag in zip(_STOP_REASONS, stop_flags, strict=True) if flag), 0),
        )

    def forward_backward(
        self, micro_batches: Sequence[MicroBatch], loss_scale: float, step: int = 0
    ) -> dict[str, Tensor]:
        """Accumulate the gradient of `loss_scale` times the summed loss of `micro_batches`, averaged over ranks.

        Returns:
            This rank's sums, as float32 scalars: each loss term by its name, `positives`, `unmatched` and `boxes`.
        """
        sums = []
        for number, (shard, batch) in enumerate(micro_batches, 1):
            # A rank that has no image must still take part in DDP's communication.
            inputs = batch if len(batch) else dummy_batch(batch)
            with self.model.no_sync() if number < len(micro_batches) else nullcontext():
                with devices.autocast(self.model.device, self.settings.precision):
                    losses = self.model.forward_shard(shard, step, self.normalizer(inputs.images), inputs)
                (losses.sum() * loss_scale).backward()
            counts = {"positives": losses.positives, "unmatched": losses.unmatched, "boxes": (inputs.labels >= 0).sum()}
            parts = losses.terms | counts
            sums.append(torch.stack([part.detach().float() for part in parts.values()]))
        return dict(zip(parts, torch.stack(sums).sum(0), strict=True))

    def state_dict(self) -> dict[str, Any]:
        """Return the state that last.pth stores, apart from the EMA weights."""
        return {
            "weights": self.network.state_dict(),
            "optimiser": self.optimizer.state_dict()["state"],
            "scaler": self.scaler.state_dict(),
            **self.ema.state_dict(),
            "random": devices.get_rng_state(self.model.device),
        }

    def load_state_dict(self, state: dict[str, Any], ema_weights: dict[str, Tensor], new_stage: bool) -> None:
        """Restore `state` and the `ema_weights`. In a `new_stage`, the optimizer and the EMA's warm-up start again."""
        self.network.load_state_dict(state["weights"])
        self.ema.network.load_state_dict(ema_weights)
        self.scaler.load_state_dict(state["scaler"])
        devices.set_rng_state(self.model.device, state["random"])
        if not new_stage:
            self.ema.load_state_dict(state)
            load_optimizer_state(self.optimizer, state["optimiser"])

    def _stop_flags(self, own_reason: int) -> Tensor:
        """(len(_STOP_REASONS),) float32 on the device, with a 1 at this rank's reason to stop, if it has one."""
        flags = torch.tensor([reason == own_reason for reason in _STOP_REASONS], dtype=torch.float32)
        return flags.to(self.model.device, non_blocking=devices.supports_pin_memory(self.model.device))
