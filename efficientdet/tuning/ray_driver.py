"""Running the remaining trials of a search on Ray Tune, with the Stopper, Searcher and Callback that Tune needs."""

import json
import math
import signal
import tempfile
import time
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from ray import tune
from ray.tune.search import Searcher

from efficientdet.common.console import log
from efficientdet.common.process import STOP_SIGNALS, GracefulStop
from efficientdet.config.settings import override_settings
from efficientdet.errors import EfficientDetError, InputError, Interrupted
from efficientdet.tuning import report
from efficientdet.tuning.algorithms import ResumableASHA, suggest_values
from efficientdet.tuning.ray_trainable import KEEP_RUNNING_FILE, TrialTrainable
from efficientdet.tuning.resources import TrialResources
from efficientdet.tuning.search_state import SearchState, Trial
from efficientdet.tuning.trial_process import LOG_FILE

MAX_RESTARTS = 3  # of a trial whose process or node dies
_SAVE_TIMEOUT_SECONDS = 120


def run_trials(state: SearchState, resources: TrialResources, max_concurrent: int | None, deadline: float) -> None:
    """Run trials until all have ended or the deadline passes.

    Args:
        state: The search. It is updated and saved after each result.
        resources: What each trial gets.
        max_concurrent: The maximum number of trials at a time. None means as many as fit.
        deadline: A value of `time.time()`.

    Raises:
        Interrupted: A signal stopped the search. The running trials have saved first.
    """
    with ExitStack() as stack, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="ray")
        for number in STOP_SIGNALS:  # Tune does not restore the signal handlers that it replaces.
            stack.callback(signal.signal, number, signal.getsignal(number))
        stopper = _GracefulStopper(state, deadline)
        stack.enter_context(GracefulStop(stopper.on_signal))
        # search.json holds the state, so Tune's own experiment folder is temporary.
        storage = stack.enter_context(tempfile.TemporaryDirectory(prefix="efficientdet-", ignore_cleanup_errors=True))
        tune.Tuner(
            tune.with_resources(TrialTrainable, {"cpu": resources.cpus, "gpu": resources.gpus}),
            tune_config=tune.TuneConfig(
                search_alg=_ResumableSearcher(state, resources, stopper),
                scheduler=ResumableASHA(state),
                num_samples=-1,
                max_concurrent_trials=max_concurrent,
                reuse_actors=True,
                trial_dirname_creator=lambda trial: trial.trial_id,
            ),
            run_config=tune.RunConfig(
                name="search",
                storage_path=storage,
                verbose=0,
                stop=stopper,
                callbacks=[_StateCallback(state, stopper, stack)],
                failure_config=tune.FailureConfig(max_failures=MAX_RESTARTS),
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            ),
        ).fit()
    if stopper.error is not None:
        raise stopper.error


class _GracefulStopper(tune.Stopper):
    """Stops the search after a signal, an error or the deadline. It tells running trials to save, then stops Tune."""

    def __init__(self, state: SearchState, deadline: float) -> None:
        self.error: Exception | None = None
        self.num_running = 0
        self._deadline = deadline
        self._stop_time = math.inf  # when the trials were told to save
        self._keep_running_file = state.folder / KEEP_RUNNING_FILE
        with state.explain_write_errors():
            self._keep_running_file.write_bytes(b"go")

    def on_signal(self, number: int) -> None:
        self.error = self.error or Interrupted(number)

    @contextmanager
    def defer_errors(self) -> Iterator[None]:
        """Keep an error until the end. Tune would hide its message in a traceback, and not wait for the trials."""
        try:
            yield
        except EfficientDetError as error:
            self.error = self.error or error

    @property
    def stop_requested(self) -> bool:
        return self.error is not None or time.time() > self._deadline

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return False  # Only the scheduler stops single trials.

    def stop_all(self) -> bool:
        if self.stop_requested and self._stop_time == math.inf:
            log.info("Stopping after the running trials have saved.")
            self._stop_time = time.monotonic()
            with suppress(FileNotFoundError):  # If the folder was renamed or deleted, the trials stop by themselves.
                self._keep_running_file.write_bytes(b"")  # It is written in place, so that other nodes see it at once.
        timed_out = time.monotonic() - self._stop_time > _SAVE_TIMEOUT_SECONDS
        return self.stop_requested and (not self.num_running or timed_out)


class _ResumableSearcher(Searcher):
    """Suggests the trials that an earlier command left unfinished, and then new ones."""

    def __init__(self, state: SearchState, resources: TrialResources, stopper: _GracefulStopper) -> None:
        super().__init__("AP", "max")
        self._state = state
        self._resources = resources
        self._stopper = stopper
        self._unfinished = [trial for trial in state.trials if trial.status == "unfinished"]

    def suggest(self, trial_id: str) -> Any:
        with self._stopper.defer_errors():
            trial = None if self._stopper.stop_requested else self._next_trial()
            if trial:
                settings = self._trial_settings(trial)
                report.write_hyperparameters(self._state, trial, settings)
                job = {"settings": settings, "cpus": self._resources.cpus, "working_folder": str(Path.cwd())}
                # The job is a string, because Tune gives nested dicts a meaning of its own.
                return {"number": trial.number, "job": json.dumps(job)}
        return Searcher.FINISHED

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        """Do nothing, because `_StateCallback` has recorded the result."""

    def save(self, checkpoint_path: str) -> None:
        Path(checkpoint_path).touch()

    def _next_trial(self) -> Trial | None:
        if self._unfinished:
            return self._unfinished.pop(0)
        state = self._state
        if len(state.trials) >= state.planned:
            return None
        values = suggest_values(state.space, state.trials, state.settings.get("seed", 0))
        if values is None:
            log.info("The search space has only %d different trials.", len(state.trials))
            state.planned = len(state.trials)
        else:
            state.trials.append(Trial(len(state.trials) + 1, values))
        state.save()
        return None if values is None else state.trials[-1]

    def _trial_settings(self, trial: Trial) -> dict[str, Any]:
        folder = self._state.folder.resolve()
        settings = override_settings(self._state.settings, trial.overrides) | self._resources.device_settings
        settings.pop("num_gpus", None)
        if settings.get("cache", "auto") == "auto" and self._state.disk_cache:
            settings["cache"] = "disk"  # A cache in memory would be lost when its trial ends.
        if "log_path" in settings:  # Every search has a trial-001, so each search needs its own subfolder.
            settings["log_path"] = str(Path(settings["log_path"]) / folder.name)
        return settings | {"output": str(folder / trial.name), "resume": True}


class _StateCallback(tune.Callback):
    """Records each result of `TrialTrainable.step` in the search's state, and prints it."""

    def __init__(self, state: SearchState, stopper: _GracefulStopper, stack: ExitStack) -> None:
        self._state = state
        self._stopper = stopper
        self._stack = stack

    def setup(self, *_: Any, **__: Any) -> None:
        self._stack.enter_context(GracefulStop(self._stopper.on_signal))  # Tune has just installed its own handlers.

    def on_step_end(self, iteration: int, trials: list[Any], **_: Any) -> None:
        self._stopper.num_running = sum(trial.status == "RUNNING" for trial in trials)

    def on_trial_result(self, iteration: int, trials: list[Any], trial: Any, result: dict[str, Any], **_: Any) -> None:
        record = self._record_of(trial)
        if "missing_path" in result:
            self._stopper.error = InputError(
                f"The node {result['node']} cannot see {result['missing_path']}. Every node needs the dataset, the "
                "search folder and any -w file at the same paths. Fix that, then continue with --resume."
            )
        elif "status" in result:
            record.status = result["status"]
            record.error = result.get("error")
            record.retry = result.get("retry", False)
        elif "scores" in result:
            if len(result["scores"]) > len(record.scores):  # A restarted trial reports its earlier scores again.
                record.scores = result["scores"]
                epoch, ap = record.scores[-1]
                log.info("%s  epoch %d/%d  mAP50-95 %.3f", record.name, epoch, self._state.pinned["num_epochs"], ap)
            if result["done"]:  # The scheduler has stopped the trial.
                record.status = "stopped"
        else:
            action = "resumes" if record.nodes else "starts"
            log.info("%s  %s on %s: %s", record.name, action, result["node"], report.format_values(record))
            record.nodes.append(result["node"])
        self._save_and_log(record)

    def on_trial_recover(self, iteration: int, trials: list[Any], trial: Any, **_: Any) -> None:
        if not self._stopper.stop_requested:
            name = self._record_of(trial).name
            log.warning("%s lost its process or its node. It will resume from its checkpoint.", name)

    def on_trial_error(self, iteration: int, trials: list[Any], trial: Any, **_: Any) -> None:
        if not self._stopper.stop_requested:
            error = trial.get_pickled_error()
            message = f"It died {MAX_RESTARTS + 1} times. {str(getattr(error, 'cause', None) or error).strip()}"
            self.on_trial_result(iteration, trials, trial, {"status": "failed", "error": message, "retry": True})

    def _record_of(self, tune_trial: Any) -> Trial:
        return self._state.trials[tune_trial.config["number"] - 1]

    def _save_and_log(self, trial: Trial) -> None:
        with self._stopper.defer_errors():
            self._state.save()
            if trial.status != "unfinished":
                report.write_best_settings(self._state)
        if trial.status == "failed":
            log_file = self._state.folder / trial.name / LOG_FILE
            log.warning("%s failed, and the search continues. See %s.\n  %s", trial.name, log_file, trial.error)
        elif trial.status != "unfinished":
            log.info("%s  %s, with mAP50-95 %.3f", trial.name, trial.status_text, trial.ap)
