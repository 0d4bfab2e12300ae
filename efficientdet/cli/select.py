"""Choose the unlabeled images or video frames that are most worth labeling. Writes them pre-labeled."""

import argparse
from typing import Any

from efficientdet.cli.flags import Parser, as_keywords
from efficientdet.commands.select import FLAGS, select
from efficientdet.common.console import format_count, printable

_NUM_PRINTED = 10


def add_arguments(parser: Parser) -> None:
    """Add the flags of `select` to `parser`."""
    parser.usage = "%(prog)s -w FILE SOURCE... [options]"
    parser.group("Data").add_argument(
        "sources",
        metavar="SOURCE",
        nargs="+",
        help="An image, a video, a folder of them, or a glob pattern such as 'photos/**/*.jpg'.",
    )
    parser.add_flags(FLAGS)


def run(args: argparse.Namespace) -> dict[str, Any]:
    """Select as `args` says, print the best images, and return the `--json` document."""
    document = select(sources=args.sources, **as_keywords(args, FLAGS)).to_dict()
    selected = document["selected"]
    left_out = {
        "Copies and near-copies of labeled images": document["labeled_copies"],
        "Duplicates and near-identical frames": document["duplicates"],
        "Unreadable files": len(document["unreadable"]),
    }
    for name, count in left_out.items():
        if count:
            print(f"{name}, left out: {count:,}.")
    first = f" The first {_NUM_PRINTED}, with their scores:" if len(selected) > _NUM_PRINTED else ""
    print(f"Chose {len(selected):,} of {format_count(document['candidates'], 'image')}.{first}")
    for entry in selected[:_NUM_PRINTED]:
        frame = f", frame {entry['frame']}" if "frame" in entry else ""
        print(printable(f"  {entry['score']:.2f}  {entry['file']}{frame}: {entry['reason']}"))
    dataset = printable(document["dataset"])
    print(f"The contact sheet is {printable(document['contact_sheet'])}")
    # As --data, a part of them would be held out, and validation would lean toward the hardest images.
    print(f"The images and the model's labels are in {dataset}. Correct the labels, and give it to train --train_only.")
    return document
