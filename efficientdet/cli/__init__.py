"""The command line. Each verb is a module with `add_arguments(parser)` and `run(args)`, and imports torch in `run`.

`run` prints for people, and returns what `--json` prints for programs.
"""

import contextlib
import io
import json
import signal
import sys
from collections.abc import Sequence
from importlib import import_module, metadata

from efficientdet.cli.flags import Parser
from efficientdet.common.console import print_line, setup_logging
from efficientdet.common.system import tune_malloc
from efficientdet.errors import EfficientDetError, InputError, Interrupted

COMMANDS = {
    "train": "train a detector, or carry a run on",
    "eval": "score a checkpoint or a results file",
    "check": "inspect a dataset before spending hours on it",
    "predict": "detect in images, folders and video",
    "export": "write a deployable model",
    "benchmark": "measure throughput and memory on this hardware",
    "tune": "search for hyperparameters",
}


class InputErrorWithJson(InputError):
    """Bad input that still has a document for `--json`."""

    def __init__(self, message: str, document: object) -> None:
        super().__init__(message)
        self.document = document


def main(argv: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # a class name in any script must not crash a narrow console
            stream.reconfigure(errors="backslashreplace")
    setup_logging()
    try:
        _dispatch(list(sys.argv[1:] if argv is None else argv))
    except KeyboardInterrupt:
        print_line("Stopped by SIGINT.", sys.stderr)
        return 128 + signal.SIGINT
    except Interrupted as stop:
        print_line(str(stop), sys.stderr)
        return 128 + stop.signal_number
    except EfficientDetError as error:
        print_line(f"Error: {error}", sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    return 0


def _dispatch(words: list[str]) -> None:
    if not words or words[0] in ("-h", "--help"):
        verbs = "\n".join(f"  {verb:<11}{job}" for verb, job in COMMANDS.items())
        print(f"usage: efficientdet VERB [options]\n\n{verbs}\n\n`efficientdet VERB --help` lists a verb's options.")
    elif words[0] == "--version":
        print(metadata.version("efficientdet"))
    elif words[0] in COMMANDS:
        _run_verb(words[0], words[1:])
    else:
        raise InputError(f"unknown command {words[0]!r}. Choose from {', '.join(COMMANDS)}.")


def _run_verb(verb: str, words: list[str]) -> None:
    module = import_module(f"efficientdet.cli.{verb}")
    parser = Parser(verb, module.__doc__)
    module.add_arguments(parser)
    parser.add_switch("Output", "--json", "Print one JSON document, and everything else to standard error.")
    args = parser.parse(words)
    tune_malloc()
    if not args.json:
        module.run(args)
        return
    try:
        with contextlib.redirect_stdout(sys.stderr):
            document = module.run(args)
    except InputErrorWithJson as refusal:
        print(json.dumps(refusal.document, indent=2))
        raise
    if document is not None:  # of many processes, one has the document
        print(json.dumps(document, indent=2))
