"""The same program as `efficientdet eval`. It starts in efficientdet/cli/eval.py."""

import sys

from efficientdet.cli import main

if __name__ == "__main__":
    sys.exit(main(["eval", *sys.argv[1:]]))
