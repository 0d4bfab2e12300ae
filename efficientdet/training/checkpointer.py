"""Writing a run folder's best.pth, last.pth, config.yaml and metrics.jsonl."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from efficientdet.common.files import write_text
from efficientdet.config.project import write_project
from efficientdet.config.settings import serialize_settings
from efficientdet.model.efficientdet import EfficientDet
from efficientdet.training.resume import PER_COMMAND_SETTINGS, ResumePlan, RunStart
from efficientdet.training.run_folder import CONFIG, METRICS, events_folder, explain_write_errors
from efficientdet.weights.checkpoint import Checkpoint, save_checkpoint
from efficientdet.weights.paths import BEST, LAST


class Checkpointer:
    """Saves a run. The constructor writes config.yaml, and cuts metrics.jsonl back to the checkpoint.

    Args:
        folder: The run folder, which this process has locked.
        plan: The run that is created or resumed.
        start: Its settings and its state.
        num_images: The number of training images.
    """

    def __init__(self, folder: Path, plan: ResumePlan, start: RunStart, num_images: int) -> None:
        self._folder = folder
        self._state = start.state
        self._config = _persistent(start.config | {"data": plan.settings.data_folder})
        # A run keeps its first name, and so its TensorBoard folder under --log_path, when its folder is renamed.
        name = plan.saved["name"] if plan.saved and not plan.is_copy else folder.resolve().name
        self.events_folder = events_folder(folder, plan.settings, name)
        self._metadata: dict[str, Any] = {  # what resume.py compares a later command with
            "origin": start.origin,
            "data": start.fingerprints,
            "images": num_images,
            "name": name,
            "asked": _persistent(plan.user_values),
            "in_file": plan.project_values,
        }
        with explain_write_errors(folder):
            write_project(folder / CONFIG, self._config)
            self._write_metrics()

    def save_last(self, ema_network: EfficientDet, trainer_state: dict[str, Any]) -> None:
        """Write last.pth, with the weights of `ema_network` and `trainer_state` from `Trainer.state_dict`."""
        epochs_done = self._state.epochs_done(self._metadata["images"])
        with explain_write_errors(self._folder):
            self._save(LAST, ema_network, self._metadata | trainer_state | {"epochs_done": epochs_done})

    def save_validation(self, ema_network: EfficientDet, is_best: bool) -> None:
        """Update metrics.jsonl. If `is_best`, also write the weights of `ema_network` to best.pth."""
        with explain_write_errors(self._folder):
            if is_best:
                self._save(BEST, ema_network, None)
            self._write_metrics()

    def _save(self, name: str, network: EfficientDet, training: dict[str, Any] | None) -> None:
        spec = replace(network.spec, score_threshold=self._state.score_threshold)
        checkpoint = Checkpoint(spec, network.state_dict(), self._state.step, self._config, training)
        save_checkpoint(self._folder / name, checkpoint)

    def _write_metrics(self) -> None:
        write_text(self._folder / METRICS, "".join(json.dumps(line) + "\n" for line in self._state.history))


def _persistent(settings: dict[str, Any]) -> dict[str, Any]:
    return serialize_settings({key: value for key, value in settings.items() if key not in PER_COMMAND_SETTINGS})
