"""The same program as `efficientdet train`. The training loop is `Trainer`, in efficientdet/training/trainer.py."""

import sys

from efficientdet.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
