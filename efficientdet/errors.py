"""The exceptions that the library raises. The command line turns each into one message and an exit status."""

import signal
from importlib.util import find_spec


class EfficientDetError(Exception):
    """The base class of the library's errors. The message is complete without a traceback (exit status 1)."""


class InputError(EfficientDetError):
    """A file, setting or installation cannot be used. The message names the cause and the fix (exit status 2)."""


class TrainingError(EfficientDetError):
    """A training run cannot continue. Its last good checkpoint is kept."""


class DivergedError(TrainingError):
    """The loss is NaN or infinite, and resuming the run would not change that."""


class ProcessLostError(TrainingError):
    """A process of the run died without reporting an error. The two arguments are what happened and what to do."""

    def __str__(self) -> str:
        return " ".join(self.args)


class Interrupted(EfficientDetError):
    """A signal stopped the work, which was saved first (exit status 128 + `signal_number`).

    `advice` tells the user how to continue.
    """

    def __init__(self, signal_number: int, advice: str = "") -> None:
        super().__init__(signal_number, advice)
        self.signal_number = signal_number
        self.advice = advice

    def __str__(self) -> str:
        return f"Stopped by {signal.Signals(self.signal_number).name}. {self.advice}".strip()


def require_extra(extra: str, purpose: str, *modules: str) -> None:
    """Raise an InputError with the install command if an optional dependency is missing.

    Args:
        extra: The name of the extra in pyproject.toml.
        purpose: The feature that needs it. The message starts with this text.
        *modules: The modules that must be installed.
    """
    if missing := [module for module in modules if find_spec(module) is None]:
        raise InputError(
            f"{purpose} needs the '{extra}' extra ({', '.join(missing)} not found). "
            f'In the project\'s folder, run: pip install ".[{extra}]"'
        )
