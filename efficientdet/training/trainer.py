"""The Trainer: it builds every part of a run, and holds the training loop from `train` down to `optimizer.step()`."""

import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, nullcontext
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor

from efficientdet.common import device as devices
from efficientdet.common.console import Progress, log
from efficientdet.common.process import STOP_SIGNALS, GracefulStop
from efficientdet.config.parsers import format_duration
from efficientdet.config.recipes import CLOSE_MOSAIC_AT
from efficientdet.config.resolved_settings import ResolvedSettings, with_stage_length
from efficientdet.data.collate import Batch, dummy_batch
from efficientdet.data.dataloader import BatchLoader, BatchRequest
from efficientdet.data.index.dataset_index import DatasetIndex
from efficientdet.data.sampler import BatchSampler
from efficientdet.data.tiled_dataset import build_train_set
from efficientdet.data.transforms import Normalizer, Resizer, build_augmenter
from efficientdet.inference.crop_cache import CropCache
from efficientdet.model.batch_norm import batch_norms, running_stats
from efficientdet.model.efficientdet import ModelWithLoss
from efficientdet.model.loss import CRITERIA
from efficientdet.training import logger, model_setup
from efficientdet.training.diagnostics import Diagnostics, explain_out_of_memory, require_cache_for_tiles
from efficientdet.training.ema import ModelEMA
from efficientdet.training.gradient_check import check_gradients
from efficientdet.training.logger import OUT_OF_TIME, TensorBoardWriter
from efficientdet.training.lr_scheduler import LRScheduler
from efficientdet.training.optimizer import LossScaler, build_optimizer, clamp_fusion_weights
from efficientdet.training.parallel.data_parallel import CustomDataParallel, Shard, shard_batch
from efficientdet.training.parallel.distributed import World
from efficientdet.training.run.checkpointer import Checkpointer
from efficientdet.training.run.resume import ResumePlan, RunStart
from efficientdet.training.run.run_folder import Run, create_run_folder
from efficientdet.training.run.train_state import RunningMetrics, StepResult
from efficientdet.training.time_budget import DurationNotice, TimeBudget
from efficientdet.training.validator import Validator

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
        plan: The run to create or resume. With None, nothing is written and only `train_step` can be used.
        callbacks: Rank 0 calls each of them with each new line of metrics.jsonl.
    """

    writer: TensorBoardWriter | None = None  # Only rank 0 writes files.
    checkpointer: Checkpointer | None = None
    budget: TimeBudget | None = None

    def __init__(
        self,
        settings: ResolvedSettings,
        index: DatasetIndex,
        start: RunStart,
        world: World,
        stack: ExitStack,
        plan: ResumePlan | None = None,
        callbacks: Sequence[Callback] = (),
    ) -> None:
        self.settings = settings
        self.world = world
        self.start = start
        self.state = start.state
        self.callbacks = callbacks if world.is_main else ()
        self.device = torch.device(settings.device)
        self.stop = GracefulStop()
        self._sync_seconds = 0.0  # how long the last step waited for the device
        spec = start.network.spec

        # Data. Images stay uint8 until the normalizer converts them on the device.
        index = replace(index, levels=spec.levels)
        augmenter = build_augmenter(settings.augmentation, spec.image_size, spec.mean)
        resizer = Resizer(spec.image_size, spec.mean)
        self.normalizer = Normalizer(spec.mean, spec.std).to(self.device)
        self.train_set = build_train_set(index, spec.tile, augmenter, resizer, settings.seed)  # a CocoDataset
        val_cache = CropCache(index.splits["val"], spec)
        caches = self.train_set.image_cache, val_cache
        cache_modes = [cache.fill(settings.cache, settings.cache_dir) for cache in caches]
        if plan:
            require_cache_for_tiles(caches, cache_modes, settings)
        world.all_gather(None)  # Wait here for other machines' caches. In the first step, DDP would time out.
        self.sampler = BatchSampler(len(self.train_set), settings.batch_size, settings.seed)
        self.train_loader = stack.enter_context(BatchLoader(self.train_set, self.device, settings.num_workers))

        # Model. The loss is inside the wrapper, so each device reduces its own outputs to a few numbers.
        self.network = start.network.to(self.device)
        model_setup.freeze(self.network, settings)
        if plan and not plan.checkpoint:
            model_setup.calibrate_frozen_batch_norms(self.network, self.train_set, self.normalizer, settings)
        criterion = CRITERIA[settings.recipe.loss](self.train_set.split.class_counts().tolist())
        with_loss = ModelWithLoss(self.network, criterion)
        if plan:
            check_gradients(with_loss.to(self.device), self.device, settings.precision, world)
        self.model = CustomDataParallel(with_loss, self.device, sync_bn=settings.sync_bn, seed=settings.seed).train()
        self.ema = ModelEMA(self.network, settings.ema_decay)
        model_setup.apply_memory_and_compile_settings(with_loss, settings, world.size)
        self._bn_stats = running_stats(self.network)
        self._bn_stats_backup = [buffer.clone() for buffer in self._bn_stats]

        # Optimization.
        self.optimizer = build_optimizer(self.network, settings)
        self.lr_scheduler = LRScheduler(settings, self.state.stage_start)
        self.scaler = LossScaler(enabled=settings.precision == "fp16")
        self._parameters = [parameter for parameter in self.network.parameters() if parameter.requires_grad]
        clamps = settings.recipe.clamp_fusion_weights and not settings.head_only
        self._fusion_weights = self.network.bifpn.fusion_weights() if clamps else []

        # Validation and output.
        self.validator = Validator(val_cache, criterion, settings, world)
        self.diagnostics = Diagnostics(settings, self.state, self.train_set, world.size)
        if plan is None:
            return
        sizes = len(self.train_set), val_cache.num_windows
        self.duration_notice = DurationNotice(settings, self.state, *sizes, world.size)
        if settings.time_budget:
            self.budget = TimeBudget(settings, self.state, world, *sizes, start.open_keys)
            self._fit_schedule(self.budget)
        logger.log_dataset(index.layout, self.train_set, val_cache, cache_modes)
        logger.log_setup(settings, world, self.network, len(self.train_set))
        if plan.checkpoint:
            self.load_state_dict(plan.saved, plan.checkpoint.model, plan.new_stage)
        self.folder = plan.folder or world.broadcast_from_main(lambda: create_run_folder(plan.settings, stack))
        if world.is_main:
            self.checkpointer = Checkpointer(self.folder, plan, start, len(self.train_set))
            writer = TensorBoardWriter(self.checkpointer.events_folder, plan.saved.get("board"))
            self.writer = stack.enter_context(closing(writer))

    def train(self) -> Run:
        """Train until the last epoch, the end of the time budget, early stopping or `max_time`, and return the run.

        Raises:
            Interrupted: A signal stopped the run. It was saved first.
            TrainingError: The run diverged, or its files could not be written.
        """
        settings = self.settings
        state = self.state
        num_images = len(self.train_set)
        images_done = state.epoch * num_images + min(state.images_used, num_images)
        stop_reason = 0
        total = None if self.budget else settings.num_epochs * num_images
        with self.stop, Progress("Training", total, done=images_done) as progress:
            self.save_checkpoint()
            batches = self.train_loader.batches(self._batch_requests(state.epoch, state.images_used))
            while not stop_reason and not state.is_finished(settings.num_epochs, settings.es_patience):
                num_lines = len(state.history)
                with explain_out_of_memory(settings):
                    stop_reason = self.train_epoch(batches, progress) or self.finish_epoch()
                for metrics, callback in itertools.product(state.history[num_lines:], self.callbacks):
                    callback(dict(metrics))
            if stop_reason:
                self.save_checkpoint()
            self.world.all_gather(None)  # No rank exits before rank 0 has saved.
        events_folder = self.writer.folder if self.writer else self.folder
        return logger.log_summary(stop_reason, self.folder, events_folder, state, settings.es_patience)

    def train_epoch(self, batches: Iterator[Batch], progress: Progress) -> int:
        """Train on the rest of the current epoch, and return the reason to stop the run, or 0.

        Args:
            batches: This rank's micro-batches, in the order of `_batch_requests`.
            progress: The progress bar of the run.
        """
        settings = self.settings
        state = self.state
        for indices, epochs_done in self.sampler.batches(state.epoch, state.images_used):
            if state.budget.is_spent:
                break
            step_start = time.perf_counter()
            shards = shard_batch(len(indices), self.world, settings.accumulate)
            micro_batches = [(shard, next(batches)) for shard in shards]
            data_seconds = time.perf_counter() - step_start
            lr = self.lr_scheduler.get_lr(epochs_done)
            result = self.train_step(micro_batches, lr)
            seconds = time.perf_counter() - step_start

            state.record_step(result, len(indices), seconds)
            if self.writer:
                self.writer.log_step(state, result, lr, len(indices) / seconds)
            self.diagnostics.after_step(result, indices, data_seconds, self._sync_seconds, seconds)
            if self.budget is None:
                self.duration_notice.after_step(seconds)
            elif self.budget.after_step(seconds):
                self._fit_schedule(self.budget)
                log.info("%s", logger.describe_optimizer(self.settings))
            if settings.debug and self.world.is_main and state.images_used == len(indices):
                logger.save_debug_images(self.folder, micro_batches[0][1], self.ema.network, self.normalizer, state)
            progress.advance(len(indices), self._progress_note())
            if result.stop_reason:
                return result.stop_reason
            due_by_steps = settings.save_interval and state.step % settings.save_interval == 0
            if (due_by_steps or time.monotonic() - self._saved_at > settings.save_time) and not state.skipped_in_a_row:
                self.save_checkpoint()
        return 0

    def train_step(self, micro_batches: Sequence[MicroBatch], lr: float) -> StepResult:
        """Update the weights once, with one synchronization between the host and the device.

        If the loss or the gradient is not finite, every rank skips the update. A step that overflows in fp16 is
        repeated with a lower loss scale, so that a short run does not lose its batches to finding the scale.

        Args:
            micro_batches: This rank's part of the batch, on the device. More than one means gradient accumulation.
            lr: The learning rate, before each parameter group's `lr_factor`.
        """
        initial_scale = self.scaler.scale
        result = self._attempt_step(micro_batches, lr)
        while result.overflowed:
            result = self._attempt_step(micro_batches, lr)
        if result.skipped:  # No scale helps this batch, so the next one starts from the same scale.
            self.scaler.scale = initial_scale
        return result

    def _attempt_step(self, micro_batches: Sequence[MicroBatch], lr: float) -> StepResult:
        torch._foreach_copy_(self._bn_stats_backup, self._bn_stats)
        # The loss is normalized by the positive anchors of the whole batch, which are known only after the backward
        # pass. Until then, this estimate keeps the gradients in a safe range.
        loss_scale = self.scaler.scale / (100 * self.settings.batch_size)
        sums = self.forward_backward(micro_batches, loss_scale)
        gradients = [parameter.grad for parameter in self._parameters if parameter.grad is not None]

        # The stop flags are reduced with the sums, so the ranks agree to stop without more communication.
        totals = self.world.all_reduce(torch.cat([torch.stack(list(sums.values())), self._stop_flags()]))
        values = torch.cat([torch.nn.utils.get_total_norm(gradients)[None], totals])
        sync_start = time.perf_counter()
        scaled_norm, *numbers = values.tolist()
        self._sync_seconds = time.perf_counter() - sync_start
        terms = dict(zip(sums, numbers, strict=False))
        stop_flags = numbers[len(sums) :]
        positives, unmatched, boxes = map(terms.pop, ("positives", "unmatched", "boxes"))
        unscale = self.world.size / (loss_scale * (positives + 1))  # DDP averages over ranks, and we want the sum.
        gradient_norm = scaled_norm * unscale

        loss_is_finite = math.isfinite(sum(terms.values()))
        if skipped := not (loss_is_finite and math.isfinite(gradient_norm)):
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

    def forward_backward(self, micro_batches: Sequence[MicroBatch], loss_scale: float) -> dict[str, Tensor]:
        """Accumulate the gradient of `loss_scale` times the summed loss of `micro_batches`, averaged over ranks.

        Returns:
            This rank's sums, as float32 scalars: each loss term by its name, `positives`, `unmatched` and `boxes`.
        """
        sums = []
        for number, (shard, batch) in enumerate(micro_batches, 1):
            # A rank that has no image must still take part in DDP's communication.
            inputs = batch if len(batch) else dummy_batch(batch)
            with self.model.no_sync() if number < len(micro_batches) else nullcontext():
                with devices.autocast(self.device, self.settings.precision):
                    losses = self.model.forward_shard(shard, self.state.step, self.normalizer(inputs.images), inputs)
                (losses.sum() * loss_scale).backward()
            counts = {"positives": losses.positives, "unmatched": losses.unmatched, "boxes": (inputs.labels >= 0).sum()}
            parts = losses.terms | counts
            sums.append(torch.stack([part.detach().float() for part in parts.values()]))
        return dict(zip(parts, torch.stack(sums).sum(0), strict=True))

    def finish_epoch(self) -> int:
        """Validate and save if that is due, and return the reason to stop the run, or 0."""
        settings = self.settings
        state = self.state
        is_last = state.epoch + 1 == settings.num_epochs or state.budget.is_spent
        if is_last and state.skipped_in_a_row and not state.tally.steps:  # a short run that skipped every step
            raise self.diagnostics.divergence_error()
        is_due = self.budget.is_validation_due() if self.budget else (state.epoch + 1) % settings.val_interval == 0
        if not (is_due or is_last):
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
        is_best = state.record_score(metrics["AP"], settings.es_min_delta)
        logger.log_epoch(metrics, self._expected_epochs(), is_best)
        self.diagnostics.after_validation(self.lr_scheduler.progress(state.epoch), validation.num_detections)
        state.tally = RunningMetrics()
        if self.writer and self.checkpointer:
            self.writer.log_validation(state.step, validation)
            self.checkpointer.save_validation(self.ema.network, is_best)
        if self.budget:
            state.budget.validation_seconds = time.perf_counter() - validation_start
        if state.is_finished(settings.num_epochs, settings.es_patience) or not state.skipped_in_a_row:
            self.save_checkpoint()
        return 0

    def save_checkpoint(self) -> None:
        """Write last.pth."""
        if self.budget:
            self.budget.record_time()
        if self.checkpointer:
            self.checkpointer.save_last(self.ema.network, self.state_dict())
            self.folder = self.checkpointer.folder  # It may have been renamed.
        self._saved_at = time.monotonic()

    def state_dict(self) -> dict[str, Any]:
        """Return what resuming needs, apart from the EMA weights. The keys are part of the checkpoint format."""
        return {
            "state": asdict(self.state),
            "stepper": {
                "weights": self.network.state_dict(),
                "optimiser": self.optimizer.state_dict()["state"],
                "scaler": self.scaler.state_dict(),
                "average_updates": self.ema.updates,
                "random": devices.get_rng_state(self.device),
            },
            "board": self.writer.state_dict() if self.writer else None,
        }

    def load_state_dict(self, state_dict: dict[str, Any], ema_weights: dict[str, Tensor], new_stage: bool) -> None:
        """Restore the model, the optimizer and the random state. `state` and `board` are read by their constructors.

        Args:
            state_dict: The result of `state_dict`.
            ema_weights: The state dict of the EMA network.
            new_stage: Whether the optimizer and the EMA's warm-up start again.
        """
        saved = state_dict["stepper"]
        self.network.load_state_dict(saved["weights"])
        self.ema.network.load_state_dict(ema_weights)
        self.scaler.load_state_dict(saved["scaler"])
        devices.set_rng_state(self.device, saved["random"])
        if not new_stage:
            self.ema.updates = saved["average_updates"]
            # The parameter groups are not restored, because options such as `fused` depend on the current device.
            self.optimizer.load_state_dict({**self.optimizer.state_dict(), "state": saved["optimiser"]})
            for parameter, moments in self.optimizer.state.items():  # Fused optimizers need the parameter's layout.
                moments |= {key: torch.empty_like(parameter).copy_(x) for key, x in moments.items() if x.ndim == 4}

    def _fit_schedule(self, budget: TimeBudget) -> None:
        """Take the recipe's values for the length of the stage that `budget` has planned."""
        start = self.start
        settings = with_stage_length(
            self.settings, start.config, start.open_keys, len(self.train_set), start.origin, budget.planned_epochs
        )
        self.settings = budget.settings = self.diagnostics.settings = settings
        self.lr_scheduler = LRScheduler(settings, self.state.stage_start, self.state.budget)
        self.ema.decay = settings.ema_decay
        for norm in batch_norms(self.network):
            norm.momentum = settings.bn_momentum

    def _expected_epochs(self) -> int:
        return self.budget.expected_epochs if self.budget else self.settings.num_epochs

    def _progress_note(self) -> str:
        state = self.state
        loss = state.tally.loss / max(state.tally.steps, 1)
        note = f"epoch {state.epoch + 1}/{self._expected_epochs()}, loss {loss:.3f}"
        return f"{note}, {format_duration(max(round(self.budget.seconds_left), 0))} left" if self.budget else note

    def _batch_requests(self, first_epoch: int, images_used: int) -> Iterator[BatchRequest]:
        """This rank's micro-batches for the rest of the run, so that the workers prefetch across epochs."""
        for epoch in range(first_epoch, self.settings.num_epochs):
            for indices, epochs_done in self.sampler.batches(epoch, images_used if epoch == first_epoch else 0):
                mosaic = self.lr_scheduler.progress(epochs_done) < CLOSE_MOSAIC_AT
                for shard in shard_batch(len(indices), self.world, self.settings.accumulate):
                    yield BatchRequest(indices[shard.start : shard.stop], epoch, mosaic)

    def _stop_flags(self) -> Tensor:
        """(len(_STOP_REASONS),) float32 on the device, with a 1 at this rank's reason to stop, if it has one."""
        own_reason = self.stop.signal_number or (OUT_OF_TIME if time.time() > self.settings.deadline else 0)
        flags = torch.tensor([reason == own_reason for reason in _STOP_REASONS], dtype=torch.float32)
        return flags.to(self.device, non_blocking=devices.supports_pin_memory(self.device))
