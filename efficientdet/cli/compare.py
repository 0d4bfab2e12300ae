"""Score several models on one split, and tell whether each one's mAP really differs from that of the first."""

import argparse
from typing import Any

from efficientdet.cli.flags import Parser, argument_type, as_keywords
from efficientdet.commands.compare import FLAGS, compare
from efficientdet.config import parsers


def add_arguments(parser: Parser) -> None:
    """Add the flags of `compare` to `parser`."""
    parser.usage = "%(prog)s A B... [options]"
    parser.group("Model").add_argument(
        "models",
        metavar="A B",
        nargs="+",
        type=argument_type(parsers.path),
        help="Run folders, checkpoints, exported models or COCO results files (.json). The first one is the baseline.",
    )
    parser.add_flags(FLAGS)


def run(args: argparse.Namespace) -> dict[str, Any]:
    """Compare the models that `args` names, print the result, and return the `--json` document."""
    from efficientdet.evaluation.comparison import format_comparison

    document = compare(args.models, **as_keywords(args, FLAGS)).to_dict()
    print(f"\n{format_comparison(document)}")
    return document
