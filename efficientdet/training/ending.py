"""What a run says when it ends."""

from pathlib import Path

from efficientdet.config.settings import Settings
from efficientdet.console import command, log
from efficientdet.errors import InputError, Interrupted
from efficientdet.training.loop import OUT_OF_TIME, is_finished
from efficientdet.training.plan import Plan
from efficientdet.training.run_folder import Run
from efficientdet.training.state import State
from efficientdet.weights.paths import BEST, LAST


def already_finished(plan: Plan) -> Run | None:
    if plan.previous is None or plan.previous.training is None or plan.folder is None:
        return None
    state, settings = State.from_dict(plan.previous.training["state"]), plan.settings
    if plan.new_stage:
        state.validations_without_gain = 0
    if settings.num_epochs is None or not is_finished(state, settings):
        return None
    if state.best_epoch is None:
        raise InputError(
            f"{plan.folder} has done {state.epoch} epochs but has not been validated yet. Give --num_epochs "
            f"{state.epoch + 1} or more, or score its {LAST} with eval."
        )
    if state.out_of_patience(settings.es_patience):
        log.info(
            "%s has finished: it stopped early, at epoch %d. --es_patience 0 carries it on.", plan.folder, state.epoch
        )
    else:
        log.info("%s has finished its %d epochs. A higher --num_epochs trains it further.", plan.folder, state.epoch)
    return _finished(plan.folder, state)


def conclude(reason: int, folder: Path, state: State, settings: Settings, events: Path) -> Run:
    if state.skipped_steps:
        log.info(
            "%d of %d steps were skipped, their loss or gradient not being finite.", state.skipped_steps, state.step
        )
    if reason:
        advice = f"Saved at step {state.step}. To carry on: {command('train', '--resume', folder)}"
        if reason != OUT_OF_TIME:
            raise Interrupted(reason, advice)
        log.info("--max_time is up. %s", advice)
        return Run(folder, False, state.step, state.best_ap, state.history)
    if state.out_of_patience(settings.es_patience):
        log.info("Stopped early: AP has not improved in %d validations.", settings.es_patience)
    return _finished(folder, state, f"\nCurves and pictures: {command('--logdir', events, program='tensorboard')}")


def _finished(folder: Path, state: State, curves: str = "") -> Run:
    log.info(
        "Best AP %.3f, at epoch %s.\nThe run is in %s, and its best weights in %s.%s\nNext: %s",
        state.best_ap or 0.0, state.best_epoch, folder, BEST, curves,
        command("eval", "-w", folder / BEST, "--output", folder / "eval"),
    )  # fmt: skip
    return Run(folder, True, state.step, state.best_ap, state.history)
