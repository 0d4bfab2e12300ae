"""The same program as `efficientdet eval`. The work is done by `Evaluator` in efficientdet/evaluation/evaluator.py."""

import sys

from efficientdet.cli import main

if __name__ == "__main__":
    sys.exit(main(["eval", *sys.argv[1:]]))
