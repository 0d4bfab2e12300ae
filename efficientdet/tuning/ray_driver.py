"""Running a search's remaining trials on Ray Tune, and keeping the ledger as they go."""

import json
import math
import signal
import tempfile
import time
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from ray import tune
from ray.tune.search import Searcher

from efficientdet.common.console import log
from efficientdet.common.process import STOP_SIGNALS, GracefulStop
from efficientdet.errors import EfficientDetError, InputError, Interrupted
from efficientdet.tuning import report
from efficientdet.tuning.algorithms import ResumableASHA, suggest_values
from efficientdet.tuning.ray_trainable import GO, TrialTrainable
from efficientdet.tuning.report import write_hyperparameters
from efficientdet.tuning.resources import TrialResources
from efficientdet.tuning.search_state import SearchState, Trial
from efficientdet.tuning.trial_process import LOG

RESTARTS = 3  # of a trial whose process or node dies
_SECONDS_TO_SAVE = 120


def run_trials(ledger: SearchState, share: TrialResources, at_once: int | None, deadline: float) -> None:
    """Until all have ended or `deadline` passes. Raises Interrupted for a signal, once the trials have saved."""
    with ExitStack() as stack, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="ray")
        for number in STOP_SIGNALS:  # Tune leaves its own handlers behind
            stack.callback(signal.signal, number, signal.getsignal(number))
        pause = _Pause(ledger, deadline)
        stack.enter_context(GracefulStop(pause.on_signal))
        # The ledger is the record, so Tune's own is thrown away.
        storage = stack.enter_context(tempfile.TemporaryDirectory(prefix="efficientdet-", ignore_cleanup_errors=True))
        tune.Tuner(
            tune.with_resources(TrialTrainable, {"cpu": share.cpus, "gpu": share.gpus}),
            tune_config=tune.TuneConfig(
                search_alg=_Source(ledger, share, pause), scheduler=ResumableASHA(ledger), num_samples=-1,
                max_concurrent_trials=at_once, reuse_actors=True, trial_dirname_creator=lambda trial: trial.trial_id,
            ),
            run_config=tune.RunConfig(
                name="search", storage_path=storage, verbose=0, stop=pause, callbacks=[_Scribe(ledger, pause, stack)],
                failure_config=tune.FailureConfig(max_failures=RESTARTS),
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            ),
        ).fit()  # fmt: skip
    if pause.error is not None:
        raise pause.error


class _Pause(tune.Stopper):
    """Ends the search early, in two steps: running trials are asked to save, and then Tune is stopped."""

    def __init__(self, ledger: SearchState, deadline: float) -> None:
        self._file, self._deadline = ledger.folder / GO, deadline
        with ledger.writing():
            self._file.write_bytes(b"go")
        self._began = math.inf
        self.error: Exception | None = None
        self.running = 0

    def on_signal(self, number: int) -> None:
        self.error = self.error or Interrupted(number)

    @contextmanager
    def on_errors(self) -> Iterator[None]:
        """Keeps an error for the end. Tune would bury its message in a traceback, and not wait for the trials."""
        try:
            yield
        except EfficientDetError as error:
            self.error = self.error or error

    @property
    def wanted(self) -> bool:
        return self.error is not None or time.time() > self._deadline

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return False

    def stop_all(self) -> bool:
        if self.wanted and self._began == math.inf:
            log.info("Stopping, once the running trials have saved.")
            self._began = time.monotonic()
            self._file.write_bytes(b"")  # in place, so that other nodes see it at once
        return self.wanted and (not self.running or time.monotonic() - self._began > _SECONDS_TO_SAVE)


class _Source(Searcher):
    """First the trials that an earlier command left unfinished, then new ones."""

    def __init__(self, ledger: SearchState, share: TrialResources, pause: _Pause) -> None:
        super().__init__("AP", "max")
        self._ledger, self._share, self._pause = ledger, share, pause
        self._waiting = [trial for trial in ledger.trials if trial.status == "unfinished"]

    def suggest(self, trial_id: str) -> Any:
        with self._pause.on_errors():
            if not self._pause.wanted and (trial := self._waiting.pop(0) if self._waiting else self._new()):
                settings = self._settings(trial)
                write_hyperparameters(self._ledger, trial, settings)
                job = {"settings": settings, "cpus": self._share.cpus, "working_folder": str(Path.cwd())}
                return {"number": trial.number, "job": json.dumps(job)}
        return Searcher.FINISHED

    def _new(self) -> Trial | None:
        ledger = self._ledger
        if len(ledger.trials) >= ledger.planned:
            return None
        if (values := suggest_values(ledger.space, ledger.trials, ledger.settings.get("seed", 0))) is None:
            log.info("The space holds only %d different trials.", len(ledger.trials))
            ledger.planned = len(ledger.trials)
        else:
            ledger.trials.append(Trial(len(ledger.trials) + 1, values))
        ledger.save()
        return None if values is None else ledger.trials[-1]

    def _settings(self, trial: Trial) -> dict[str, Any]:
        folder = self._ledger.folder.resolve()
        settings = self._ledger.settings | trial.changes | self._share.settings
        settings.pop("num_gpus", None)
        if settings.get("cache", "auto") == "auto" and self._ledger.disk_cache:  # one in memory ends with its trial
            settings["cache"] = "disk"
        if "log_path" in settings:  # every search has a trial-001
            settings["log_path"] = str(Path(settings["log_path"]) / folder.name)
        return settings | {"output": str(folder / trial.name), "resume": True}

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        """The ledger has it already."""

    def save(self, checkpoint_path: str) -> None:
        Path(checkpoint_path).touch()


class _Scribe(tune.Callback):
    def __init__(self, ledger: SearchState, pause: _Pause, stack: ExitStack) -> None:
        self._ledger, self._pause, self._stack = ledger, pause, stack

    def setup(self, *_: Any, **__: Any) -> None:
        self._stack.enter_context(GracefulStop(self._pause.on_signal))  # Tune has just put its own handlers in

    def on_step_end(self, iteration: int, trials: list[Any], **_: Any) -> None:
        self._pause.running = sum(trial.status == "RUNNING" for trial in trials)

    def _ours(self, trial: Any) -> Trial:
        return self._ledger.trials[trial.config["number"] - 1]

    def on_trial_result(self, iteration: int, trials: list[Any], trial: Any, result: dict[str, Any], **_: Any) -> None:
        ours = self._ours(trial)
        if "unseen" in result:
            self._pause.error = InputError(
                f"The node {result['node']} cannot see {result['unseen']}. Every node needs the dataset, the search's "
                "folder and any -w file at the same paths. Mend that, then carry on with --resume."
            )
        elif "status" in result:
            ours.status, ours.error, ours.retry = result["status"], result.get("error"), result.get("retry", False)
        elif "scores" in result:
            if len(result["scores"]) > len(ours.scores):
                ours.scores = result["scores"]
                log.info("%s  %s", ours.name, report.format_progress(self._ledger, ours))
            if result["done"]:  # the scheduler's word
                ours.status = "stopped"
        else:
            verb = "carries on" if ours.nodes else "starts"
            log.info("%s  %s at %s: %s", ours.name, verb, result["node"], report.format_values(ours))
            ours.nodes.append(result["node"])
        self._record(ours)

    def on_trial_recover(self, iteration: int, trials: list[Any], trial: Any, **_: Any) -> None:
        if not self._pause.wanted:
            log.warning(
                "%s lost its process or its node. It will carry on from its checkpoint.", self._ours(trial).name
            )

    def on_trial_error(self, iteration: int, trials: list[Any], trial: Any, **_: Any) -> None:
        if not self._pause.wanted:
            ours, error = self._ours(trial), trial.get_pickled_error()
            cause = str(getattr(error, "cause", None) or error).strip()
            ours.status, ours.error, ours.retry = "failed", f"It died {RESTARTS + 1} times. {cause}", True
            self._record(ours)

    def _record(self, trial: Trial) -> None:
        with self._pause.on_errors():
            self._ledger.save()
            if trial.status != "unfinished":
                report.write_best(self._ledger)
        if trial.status == "failed":
            file = self._ledger.folder / trial.name / LOG
            log.warning("%s failed, and the search goes on. See %s.\n  %s", trial.name, file, trial.error)
        elif trial.status != "unfinished":
            log.info("%s  %s, with AP %.3f", trial.name, trial.status_text, trial.ap)
