"""The errors that the library raises. The command line turns them into one message and an exit status."""

import signal
from importlib.util import find_spec


class EfficientDetError(Exception):
    """A failure whose message says all that a user needs (exit status 1)."""


class InputError(EfficientDetError):
    """A file, setting or installation that cannot be used. The message names the cause and the mend (exit status 2)."""


class TrainingError(EfficientDetError):
    """A run that cannot go on. Its last good checkpoint is kept."""


class DivergedError(TrainingError):
    """The loss is not finite, and would not be after a resume either."""


class ProcessLostError(TrainingError):
    """One of a run's processes died without a word. Its arguments are what happened, and what to do."""

    def __str__(self) -> str:
        return " ".join(self.args)


class Interrupted(EfficientDetError):
    """A signal stopped the work, which was saved first (exit status 128 plus the signal's number)."""

    def __init__(self, signal_number: int, advice: str = "") -> None:
        super().__init__(signal_number, advice)
        self.signal_number, self.advice = signal_number, advice

    def __str__(self) -> str:
        return f"Stopped by {signal.Signals(self.signal_number).name}. {self.advice}".strip()


def require_extra(extra: str, purpose: str, *modules: str) -> None:
    """Name the install command when an optional dependency is missing."""
    if missing := [module for module in modules if find_spec(module) is None]:
        raise InputError(
            f"{purpose} needs the '{extra}' extra ({', '.join(missing)} not found). "
            f'In the project\'s folder, run: pip install ".[{extra}]"'
        )
