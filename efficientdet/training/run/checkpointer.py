"""Writing a run folder's best.pth, last.pth, config.yaml, splits.json, metrics.jsonl and copy of its fixes."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from efficientdet.common.console import log
from efficientdet.common.files import FileInUseError, keep_old_version, replace_file, write_text
from efficientdet.config.command_line import format_command
from efficientdet.config.model_paths import BEST, LAST, METRICS
from efficientdet.config.moved_sources import APPLIED_FIXES
from efficientdet.config.project import write_project
from efficientdet.config.settings import as_paths, serialize_settings
from efficientdet.data.index.fixes_file import read_fixes, write_fixes
from efficientdet.data.index.run_splits import write_splits
from efficientdet.errors import InputError, TrainingError
from efficientdet.evaluation.fast_coco_eval import CocoScores
from efficientdet.model.efficientdet import EfficientDet
from efficientdet.training.run.resume import PER_COMMAND_SETTINGS, ResumePlan, RunStart
from efficientdet.training.run.run_folder import (
    CONFIG,
    PENDING,
    PREVIOUS,
    TrackedFolder,
    contains_run,
    events_folder,
    explain_write_errors,
    new_run_folder,
)
from efficientdet.weights.checkpoint import Checkpoint, load_checkpoint, save_checkpoint
from efficientdet.weights.provenance import Provenance


class Checkpointer:
    """Saves a run. The constructor writes config.yaml, and cuts metrics.jsonl back to the checkpoint.

    Args:
        folder: The run folder, which this process has locked.
        plan: The run that is created or resumed.
        start: Its settings and its state.
        num_images: The number of training images.
        file_names: The images of each split, for splits.json.
    """

    def __init__(
        self, folder: Path, plan: ResumePlan, start: RunStart, num_images: int, file_names: dict[str, list[str]]
    ) -> None:
        self._folder = TrackedFolder(folder)
        self._was_deleted = False
        self._last_save: tuple[int, int] | None = None  # identifies the last.pth that this run wrote
        self._state = start.state
        self._splits = start.splits
        # The last line of metrics.jsonl, unless the validation data has changed since then.
        self._validation = start.state.history[-1] if start.state.history and not start.old_best else None
        self._config = _persistent(vars(start.settings) | {"data": plan.settings.resolved_data})
        # A run keeps its first name, and so its TensorBoard folder under --log_path, when its folder is renamed.
        name = plan.saved["name"] if plan.saved and not plan.copied_from else folder.resolve().name
        self.events_folder = events_folder(folder, plan.settings, name)
        self._metadata: dict[str, Any] = {  # what resume.py compares a later command with
            "origin": start.origin,
            "data": start.fingerprints,
            "images": num_images,
            "name": name,
            "asked": _persistent(plan.user_values),
            "in_file": plan.project_values,
        }
        self._write(lambda: write_project(self.folder / CONFIG, self._config))
        self._write(lambda: write_splits(self.folder, file_names))
        if start.settings.fixes:
            fixes = read_fixes(as_paths(start.settings.fixes))
            self._write(lambda: write_fixes(self.folder / APPLIED_FIXES, fixes))
        self._write(self._write_metrics)
        stored = plan.checkpoint.settings if plan.checkpoint else self._config
        if any(stored.get(key) != self._config.get(key) for key in ("data", "fixes")) and not start.old_best:
            self._point_best_to_dataset()

    @property
    def folder(self) -> Path:
        """The run folder at the last save. It may have been renamed since the run began."""
        return self._folder.path

    def save_last(self, ema_network: EfficientDet, trainer_state: dict[str, Any]) -> None:
        """Write last.pth, with the weights of `ema_network` and `trainer_state` from `Trainer.state_dict`.

        Raises:
            TrainingError: It cannot be written. Or the run folder was deleted, and the run has been saved in a new one.
        """
        epochs_done = self._state.epochs_done(self._metadata["images"])
        training = self._metadata | trainer_state | {"epochs_done": epochs_done}
        self._write(lambda: self._save(LAST, self._checkpoint(ema_network, training)))
        self._last_save = _size_and_time(self.folder / LAST)
        self._write(self._install_pending_best)
        if self._was_deleted:
            raise TrainingError(
                f"The run folder was deleted or moved to another disk during the run. {self.folder} was created, "
                f"without the earlier {BEST} and curves, and the run was saved there at step {self._state.step}. "
                f"To resume: {format_command('train', resume=self.folder)}"
            )

    def save_validation(self, ema_network: EfficientDet, is_best: bool) -> None:
        """Update metrics.jsonl. If `is_best`, also write the weights of `ema_network` to best.pth."""
        self._validation = self._state.history[-1]
        if is_best:
            self._write(lambda: self._save(BEST, self._checkpoint(ema_network, None)))
        self._write(self._write_metrics)

    def rewrite_best(self, best: Checkpoint, scores: CocoScores, metrics: dict[str, Any]) -> None:
        """Write `best` to best.pth again, with the thresholds in its `scores` and `metrics` on the new dataset."""
        spec = replace(best.spec, score_threshold=scores.threshold, class_thresholds=scores.class_thresholds)
        self._save_best_again(replace(best, spec=spec, provenance=self._provenance(metrics)))

    def _save_best_again(self, best: Checkpoint) -> None:
        self._write(lambda: self._save(BEST, replace(best, settings=self._config, splits=self._splits)))

    def _point_best_to_dataset(self) -> None:
        """`eval` finds the dataset through best.pth, which may not be written again after the dataset has changed."""
        if self._state.best_epoch is None:
            return
        try:
            best = load_checkpoint(self.folder / BEST)
        except InputError as error:
            log.warning("%s", error)
            return
        self._save_best_again(best)

    def _write(self, write: Callable[[], None]) -> None:
        with explain_write_errors(self.folder):
            self._find_folder()
            try:
                write()
            except FileNotFoundError:  # The folder was renamed or deleted in the middle of the write.
                self._find_folder()
                write()

    def _find_folder(self) -> None:
        old_path = self.folder
        if self._folder.locate():
            if self.folder != old_path:
                log.warning("%s was renamed to %s. The run continues there.", old_path, self.folder)
        elif self._last_save and _size_and_time(old_path / LAST) == self._last_save:
            # It is the same run in another inode, as on some network file systems, or behind a link to another disk.
            self._folder = TrackedFolder(old_path)
        else:
            self._was_deleted = True
            path = new_run_folder(old_path.parent) if contains_run(old_path) else old_path  # Another run may be there.
            path.mkdir(parents=True, exist_ok=True)
            self._folder = TrackedFolder(path)
            write_project(path / CONFIG, self._config)
            self._write_metrics()

    def _checkpoint(self, network: EfficientDet, training: dict[str, Any] | None) -> Checkpoint:
        state = self._state
        spec = replace(network.spec, score_threshold=state.score_threshold, class_thresholds=state.class_thresholds)
        step = self._state.step
        is_validated = self._validation is not None and self._validation["step"] == step
        provenance = self._provenance(self._validation if is_validated else None)
        return Checkpoint(spec, network.state_dict(), step, self._config, training, self._splits, provenance)

    def _provenance(self, metrics: dict[str, Any] | None) -> Provenance:
        provenance = Provenance.now(self._config["data"])
        return provenance if metrics is None else provenance.with_score(metrics, self._state.score_caveat)

    def _save(self, name: str, checkpoint: Checkpoint) -> None:
        pending = self.folder / PENDING[name]
        try:
            with keep_old_version(self.folder / name, self.folder / PREVIOUS[name]):
                save_checkpoint(self.folder / name, checkpoint)
                pending.unlink(missing_ok=True)
        except FileInUseError as error:
            save_checkpoint(pending, checkpoint)
            log.warning(
                "%s, so this save is in %s. Close that program. A later save, or --resume, puts the file in its place.",
                error.strerror,
                pending,
            )

    def _install_pending_best(self) -> None:
        if (pending := self.folder / PENDING[BEST]).exists():
            # `_save` has warned that the file is in use.
            with suppress(FileInUseError), keep_old_version(self.folder / BEST, self.folder / PREVIOUS[BEST]):
                replace_file(pending, self.folder / BEST)

    def _write_metrics(self) -> None:
        text = "".join(json.dumps(line) + "\n" for line in self._state.history)
        try:
            write_text(self.folder / METRICS, text)
        except FileInUseError as in_use:  # A program that follows the file prevents replacing it, but not writing it.
            try:
                (self.folder / METRICS).write_bytes(text.encode())
            except PermissionError:
                log.warning("%s. Close that program, and the next validation updates it.", in_use.strerror)


def _size_and_time(file: Path) -> tuple[int, int] | None:
    return (file.stat().st_size, int(file.stat().st_mtime)) if file.is_file() else None


def _persistent(settings: dict[str, Any]) -> dict[str, Any]:
    return serialize_settings({key: value for key, value in settings.items() if key not in PER_COMMAND_SETTINGS})
