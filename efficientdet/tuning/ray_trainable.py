"""The Trainable that Ray Tune runs for a trial. It starts a `TrialProcess`, and reports each line of metrics.jsonl."""

import json
import platform
from pathlib import Path
from typing import Any

import ray
from ray import tune

from efficientdet.config.model_paths import METRICS
from efficientdet.errors import TrainingError
from efficientdet.tuning.trial_process import TrialProcess

# When this file in the search folder becomes empty, trials save and stop. A file can be emptied even on a full disk.
KEEP_RUNNING_FILE = ".go"


class TrialTrainable(tune.Trainable):
    """Runs one trial at a time. Tune keeps no checkpoint: a restarted trial resumes from its folder, on any node."""

    _process: TrialProcess | None = None

    def setup(self, config: dict[str, Any]) -> None:
        """Prepare the actor's first trial. `config["job"]` is the argument of `TrialProcess.start`, as JSON."""
        self._node = f"{platform.node()} ({ray.get_runtime_context().get_node_id()[:8]})"
        self.reset_config(config)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        """Stop the current trial, and prepare the trial of `new_config`. Its process is reused."""
        if self._process is not None:
            self._process.stop()
        self._job = json.loads(new_config["job"])
        self._num_reported: int | None = None  # the validations that Tune has been told of; None before the start
        return True

    def cleanup(self) -> None:
        """Stop the current trial, and end its process."""
        if self._process is not None:
            self._process.stop()
            self._process.close()

    def step(self) -> dict[str, Any]:
        """Wait for the trial's next event, and return it.

        Returns:
            `node`, which is the only key when the trial starts. After a validation, also `scores` (as in `Trial`),
            `validations` and `AP` (the best so far). At the end, also `done`, `status`, and perhaps `error`, `retry`
            or `missing_path`.
        """
        folder = Path(self._job["settings"]["output"])
        result = self._start_trial(folder) if self._num_reported is None else self._wait_for_result(folder)
        return {"node": self._node, **result}

    def _start_trial(self, folder: Path) -> dict[str, Any]:
        settings = self._job["settings"]
        keep_running_file = folder.parent / KEEP_RUNNING_FILE
        sources = settings["data"] if isinstance(settings["data"], list) else [settings["data"]]
        for path in (keep_running_file, *sources, settings.get("load_weights", folder.parent)):
            if not Path(path).exists():
                return {"done": True, "status": "unfinished", "missing_path": str(path).removesuffix(KEEP_RUNNING_FILE)}
        if not _should_keep_running(folder):
            return {"done": True, "status": "unfinished"}
        if self._process is None or not self._process.is_usable:
            self.cleanup()
            self._process = TrialProcess(max(1, self._job["cpus"] // settings["devices"]), self._job["working_folder"])
        self._process.start(self._job)
        self._num_reported = 0
        return {}

    def _wait_for_result(self, folder: Path) -> dict[str, Any]:
        assert self._process is not None and self._num_reported is not None
        while True:
            outcome = self._process.outcome  # It is read before the scores, so that the last score is never missed.
            scores = _read_scores(folder)
            if len(scores) > self._num_reported:
                self._num_reported += 1
                scores = scores[: self._num_reported]
                return {"scores": scores, "validations": len(scores), "AP": max(ap for _, ap in scores)}
            if outcome is not None and outcome["status"] in ("finished", "failed"):
                return {"done": True, **outcome}
            if not _should_keep_running(folder):
                self._process.stop()
                return {"done": True, "status": "unfinished"}
            if outcome is not None:  # After an exception, Tune restarts the trial.
                raise TrainingError(outcome.get("error", "Its process was stopped by a signal."))
            if scores:  # The scheduler has seen every score, and has not stopped the trial.
                self._process.continue_after(scores[-1][0])
            self._process.wait()


def _should_keep_running(folder: Path) -> bool:
    try:
        return bool((folder.parent / KEEP_RUNNING_FILE).read_bytes())
    except FileNotFoundError:  # The search folder was renamed or deleted.
        return False


def _read_scores(folder: Path) -> list[list[Any]]:
    try:
        lines = (folder / METRICS).read_bytes().splitlines()
    except FileNotFoundError:
        return []
    return [[line["epoch"], line["AP"]] for line in map(json.loads, lines)]
