"""A trial as Ray Tune sees it: each step is a validation. It follows metrics.jsonl, which any run writes."""

import json
import platform
from pathlib import Path
from typing import Any

import ray
from ray import tune

from efficientdet.errors import TrainingError
from efficientdet.training.run_folder import METRICS
from efficientdet.tuning.trial_process import TrialProcess

GO = ".go"  # in the search's folder: once it is emptied, which even a full disk allows, trials save and end
_SECONDS_BETWEEN_LOOKS = 0.25


class TrialTrainable(tune.Trainable):
    """Tune keeps no checkpoint: a trial that is started again, anywhere, resumes from its own folder."""

    def setup(self, config: dict[str, Any]) -> None:
        self._trainer: TrialProcess | None = None
        self._node = f"{platform.node()} ({ray.get_runtime_context().get_node_id()[:8]})"
        self._job = json.loads(config["job"])  # as text, since Tune reads meanings into nested dicts
        self._reported: int | None = None

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        if self._trainer is not None:
            self._trainer.stop()
        self._job, self._reported = json.loads(new_config["job"]), None
        return True

    def cleanup(self) -> None:
        if self._trainer is not None:
            self._trainer.stop()
            self._trainer.close()

    def step(self) -> dict[str, Any]:
        return {"node": self._node, **self._next_report()}

    def _next_report(self) -> dict[str, Any]:
        settings = self._job["settings"]
        folder = Path(settings["output"])
        go = folder.parent / GO
        if self._reported is None:
            needed = (go, settings["data"], settings.get("load_weights", folder.parent))
            if unseen := [str(path) for path in needed if not Path(path).exists()]:
                return {"done": True, "status": "unfinished", "unseen": unseen[0].removesuffix(GO)}
            if not go.read_bytes():
                return {"done": True, "status": "unfinished"}
            self._start()
            self._reported = 0
            return {}
        trainer = self._trainer
        assert trainer is not None
        while True:
            outcome, scores = trainer.outcome, _scores(folder)  # in this order, so that no last score is missed
            if len(scores) > self._reported:
                self._reported += 1
                scores = scores[: self._reported]
                return {"scores": scores, "validations": len(scores), "AP": max(ap for _, ap in scores)}
            if outcome is not None and outcome["status"] in ("finished", "failed"):
                return {"done": True, **outcome}
            if not go.read_bytes():
                trainer.stop()
                return {"done": True, "status": "unfinished"}
            if outcome is not None:  # Tune starts the trial again
                raise TrainingError(outcome.get("error", "Its process was stopped by a signal."))
            if scores:
                trainer.pass_epoch(scores[-1][0])
            trainer.wait(_SECONDS_BETWEEN_LOOKS)

    def _start(self) -> None:
        settings, cpus = self._job["settings"], self._job["cpus"]
        if self._trainer is None or not self._trainer.is_usable:
            self.cleanup()
            self._trainer = TrialProcess(max(1, cpus // settings["devices"]), self._job["working_folder"])
        self._trainer.start(settings, cpus)


def _scores(folder: Path) -> list[list[Any]]:
    try:
        lines = (folder / METRICS).read_bytes().splitlines()
    except FileNotFoundError:
        return []
    return [[line["epoch"], line["AP"]] for line in map(json.loads, lines)]
