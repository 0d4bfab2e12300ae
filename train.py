"""The same program as `efficientdet train`. The whole story is `train` in efficientdet/training/assembly.py."""

import sys

from efficientdet.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
