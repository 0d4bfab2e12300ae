"""What a run reports: TensorBoard events, console lines, the lines of metrics.jsonl and debug images."""

import io
import math
import os
import time
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.proto.summary_pb2 import Summary

from efficientdet.common.console import format_count, log
from efficientdet.common.files import make_folder
from efficientdet.config.command_line import format_command, tensorboard_command
from efficientdet.config.model_paths import BEST
from efficientdet.config.recipes import AUGMENTATION_RAMP
from efficientdet.config.resolved_settings import ResolvedSettings
from efficientdet.data.collate import Batch
from efficientdet.data.dataset import CocoDataset
from efficientdet.data.images.image_cache import ImageCache, format_bytes
from efficientdet.data.transforms import Normalizer
from efficientdet.errors import Interrupted
from efficientdet.model.efficientdet import EfficientDet
from efficientdet.model.postprocess import postprocess
from efficientdet.training import progressive_freezing
from efficientdet.training.hardware import describe_hardware
from efficientdet.training.parallel.distributed import World
from efficientdet.training.run.run_folder import Run, TrackedFolder, explain_write_errors
from efficientdet.training.run.train_state import StepResult, TrainState
from efficientdet.training.schedule import Schedule
from efficientdet.training.validator import ValidationResult, draw_batch

OUT_OF_TIME = -1  # the reason to stop at max_time; the other reasons are signal numbers
# Names in `TrainState.hints_given`, so that the summary of a resumed run repeats the warning too.
IMAGENET_FALLBACK = "imagenet_fallback"
_FALLBACK_WARNINGS = {
    IMAGENET_FALLBACK: (
        "This run started from ImageNet weights, because the COCO weights could not be downloaded. A new run with "
        "--pretrained coco should reach a higher mAP."
    ),
    "random_fallback": (  # Only runs of release 0.1.0 have it.
        "This run started from random weights, because no pretrained weights could be loaded. A new run with "
        "--pretrained coco or --pretrained imagenet should reach a much higher mAP."
    ),
}
_FROZEN_PARTS = {"head_only": "backbone and BiFPN", "freeze_bn": "BatchNorm statistics"}
_FLUSH_SECONDS = 5
_LOG_EVERY_STEP_UNTIL = 2000
_LOG_INTERVAL = 20  # in steps, after that


class TensorBoardWriter:
    """Writes event files that a resumed run can truncate to its checkpoint.

    It uses tensorboardX's synchronous EventsWriter. With SummaryWriter's thread, we could not know what is on disk.

    Args:
        folder: The folder for the event files. Several runs may share it.
        state: The `state_dict` of the resumed run's writer, or None for a new run.
    """

    def __init__(self, folder: Path, state: Mapping[str, Any] | None) -> None:
        self._folder = TrackedFolder(make_folder(folder))
        self._run_id = state["run"] if state else uuid.uuid4().hex[:8]
        self._writer: EventsWriter | None = None
        self._flushed_at = time.monotonic()
        lengths = state["lengths"] if state else {}
        with explain_write_errors(folder):
            for file in self._files():
                if file.name not in lengths:
                    file.unlink()
                elif file.stat().st_size > lengths[file.name]:
                    os.truncate(file, lengths[file.name])

    @property
    def folder(self) -> Path:
        """The folder of the event files. It may have been renamed since the run began."""
        self._folder.locate()
        return self._folder.path

    def log_step(self, state: TrainState, result: StepResult, lr: float, images_per_second: float) -> None:
        """Log the `result`, `lr` and `images_per_second` of the step that `state` has just counted."""
        if state.step > _LOG_EVERY_STEP_UNTIL and state.step % _LOG_INTERVAL and not result.skipped:
            return
        scalars = {"train/learning_rate": lr, "train/images_per_second": images_per_second}
        if result.skipped:
            scalars["train/skipped_steps"] = state.skipped_steps
        else:
            scalars |= {
                "train/gradient_norm": result.gradient_norm,
                "loss/total": sum(result.losses.values()),
                **{f"loss/{name}": loss for name, loss in result.losses.items()},
            }
        self.log_scalars(state.step, scalars)

    def log_validation(self, step: int, validation: ValidationResult) -> None:
        """Log the scores and the images of `validation` at `step`."""
        scores = validation.scores
        overall = {f"val/{name}": scores.summary[name] for name in ("AP", "AP50", "AP75", "APs", "APm", "APl", "AR100")}
        overall |= {"val/precision": scores.precision, "val/recall": scores.recall}
        per_class = {f"val_AP_by_class/{name}": metrics["AP"] for name, metrics in scores.per_class.items()}
        self.log_scalars(step, {**overall, **per_class, "val/loss": validation.loss})
        self.log_images(step, "val_pictures", validation.images)

    def log_scalars(self, step: int, scalars: Mapping[str, float | None]) -> None:
        """Log `scalars` by their tags at `step`. None is left out."""
        self._write(step, [Summary.Value(tag=tag, simple_value=x) for tag, x in scalars.items() if x is not None])

    def log_images(self, step: int, group: str, images: Sequence[Image.Image]) -> None:
        """Log `images` at `step`, with the tags `group`/0, `group`/1 and so on."""
        for number, image in enumerate(images):
            image.save(jpeg := io.BytesIO(), "JPEG", quality=90)
            encoded = Summary.Image(
                height=image.height, width=image.width, colorspace=3, encoded_image_string=jpeg.getvalue()
            )
            self._write(step, [Summary.Value(tag=f"{group}/{number}", image=encoded)])

    def state_dict(self) -> dict[str, Any]:
        """Flush, and return the length of each of this run's event files."""
        self._flush()
        return {"run": self._run_id, "lengths": {file.name: file.stat().st_size for file in self._files()}}

    def close(self) -> None:
        """Flush and close the event file."""
        with explain_write_errors(self.folder):
            if self._writer is not None:
                self._writer.close()

    def _files(self) -> list[Path]:
        return sorted(self.folder.glob(f"events.out.tfevents.*.{self._run_id}"))

    def _write(self, step: int, values: list[Any]) -> None:
        with explain_write_errors(self.folder):
            if self._writer is None:  # tensorboardX cannot mistake an absolute path for a cloud URL.
                suffix = f".{len(self._files()):04}.{self._run_id}"
                self._writer = EventsWriter(str(make_folder(self.folder).resolve() / "events"), suffix)
            self._writer.write_event(Event(wall_time=time.time(), step=step, summary=Summary(value=values)))
        if time.monotonic() - self._flushed_at > _FLUSH_SECONDS:
            self._flush()

    def _flush(self) -> None:
        with explain_write_errors(self.folder):
            if self._writer is not None:
                self._writer.flush()
        self._flushed_at = time.monotonic()


def log_dataset(dataset_format: str, train_set: CocoDataset, val_cache: ImageCache, cache_modes: Sequence[str]) -> None:
    """Print the `dataset_format`, the sizes of `train_set` and `val_cache`, and the `cache_modes` of their images."""
    cache_size = format_bytes(train_set.image_cache.nbytes + val_cache.nbytes)
    log.info(
        "%s",
        f"Data: {dataset_format} format, {format_count(len(train_set.classes), 'class', 'classes')}, "
        f"{format_count(len(train_set.split), 'training image')}, "
        f"{format_count(len(val_cache.split), 'validation image')}; "
        f"cache: {' and '.join(dict.fromkeys(cache_modes))} ({cache_size})",
    )


def log_setup(settings: ResolvedSettings, world: World, network: EfficientDet, schedule: Schedule) -> None:
    """Print the `network`, the recipe in `settings` with its `schedule`, and the hardware of `world`."""
    spec = network.spec
    num_parameters = sum(parameter.numel() for parameter in network.parameters())
    active = ", ".join(f"{key} {value}" for key, value in settings.augmentation.items() if value not in (0, (1, 1)))
    final = ", ".join(f"{key} {value}" for key, value in settings.final_augmentation.items())
    frozen = [name for key, name in _FROZEN_PARTS.items() if getattr(settings, key)]
    if progressive_freezing.applies_to(network, settings):
        frozen.append(f"the backbone's early layers, from {progressive_freezing.FREEZE_AT[0]:.0%} of the run")
    lines = [
        f"Model: {spec.size.name} with {spec.backbone}, input size {spec.image_size[0]}x{spec.image_size[1]}, "
        f"{num_parameters / 1e6:.1f} million parameters",
        f"Tiles: {spec.tile} pixels, {format_count(schedule.num_images, 'window')} per epoch" if spec.tile else "",
        f"Recipe: {settings.recipe.name}, {schedule.describe()}",
        f"  augmentation {settings.augment}" + (f": {active}" if active else ""),
        "    from epoch {} to {}, rising to ".format(*AUGMENTATION_RAMP) + final if final else "",
        f"  frozen: {'; '.join(frozen)}" if frozen else "",
        describe_hardware(settings, world),
    ]
    log.info("%s", "\n".join(filter(None, lines)))


def metrics_line(state: TrainState, validation: ValidationResult) -> dict[str, Any]:
    """Return the line of metrics.jsonl for `validation`, with the training averages that `state` holds."""
    running = state.tally
    scores = validation.scores
    return {
        "epoch": state.epoch,
        "step": state.step,
        "train_loss": running.loss / running.steps if running.steps else None,
        "val_loss": validation.loss if math.isfinite(validation.loss) else None,
        "AP": scores.summary["AP"] or 0.0,
        "AP50": scores.summary["AP50"] or 0.0,
        "precision": scores.precision,
        "recall": scores.recall,
        "images_per_second": running.images / running.seconds if running.seconds else None,
        "seconds": state.seconds,
        "skipped_steps": state.skipped_steps,
    }


def log_epoch(metrics: dict[str, Any], num_epochs: int, is_best: bool) -> None:
    """Print `metrics`, a line of metrics.jsonl, for a run of `num_epochs`. `is_best` marks the best mAP so far."""

    def text(key: str, format_spec: str = ".3f") -> str:
        return "-" if metrics[key] is None else format(metrics[key], format_spec)

    log.info(
        "%s",
        f"Epoch {metrics['epoch']:>{len(str(num_epochs))}}/{num_epochs}  loss {text('train_loss')}  "
        f"val loss {text('val_loss')}  precision {text('precision')}  recall {text('recall')}  mAP50 {text('AP50')}  "
        f"mAP50-95 {text('AP')}  {text('images_per_second', '.1f')} images/s" + ("  (best)" if is_best else ""),
    )


def log_summary(stop_reason: int, folder: Path, events_folder: Path | None, state: TrainState, patience: int) -> Run:
    """Print how a run ended and what to do next, and return the run.

    Args:
        stop_reason: 0 for a finished run, else OUT_OF_TIME or a signal's number.
        folder: The run folder.
        events_folder: TensorBoard's folder, or None if the run had finished before this command.
        state: The final state of the run.
        patience: The setting `es_patience`.

    Raises:
        Interrupted: `stop_reason` is a signal.
    """
    for name in _FALLBACK_WARNINGS.keys() & state.hints_given:
        log.warning("%s", _FALLBACK_WARNINGS[name])
    if state.skipped_steps:
        log.info("%d of %d steps were skipped for a non-finite loss or gradient.", state.skipped_steps, state.step)
    if stop_reason:
        advice = f"Saved at step {state.step}. To resume: {format_command('train', resume=folder)}"
        if stop_reason != OUT_OF_TIME:
            raise Interrupted(stop_reason, advice)
        log.info("--max_time was reached. %s", advice)
        if state.best_epoch is None and not state.budget.seconds_used:
            log.info("There is no %s yet. --time_budget fits a whole run to a time, and always writes it.", BEST)
    else:
        if events_folder and state.out_of_patience(patience):
            log.info("Stopped early: mAP has not improved in %s.", format_count(patience, "validation"))
        best = f"Best mAP50-95 {state.best_ap:.3f}, at epoch {state.best_epoch}."
        log.info("%s Best weights: %s", f"{best} {state.score_caveat}".strip(), folder / BEST)
        if events_folder:
            log.info("Curves and images: %s", tensorboard_command(events_folder))
        log.info("Next: %s", format_command("eval", weights=folder / BEST, output=folder / "eval"))
    return Run(folder, not stop_reason, state.step, state.best_ap, state.history)


@torch.no_grad()
def save_debug_images(
    folder: Path, batch: Batch, network: EfficientDet, normalizer: Normalizer, state: TrainState
) -> None:
    """Draw the ground truth of a training `batch` beside the detections of `network`, in `folder`/debug.

    `normalizer` prepares the images, and `state` gives the step and the score threshold.
    """
    detections = postprocess(network(normalizer(batch.images)), network.spec)
    images = draw_batch(batch.to("cpu"), detections, network.spec.classes, state.score_threshold)
    with explain_write_errors(folder):
        for number, image in enumerate(images):
            image.save(make_folder(folder / "debug") / f"step{state.step:06}_{number}.jpg")
