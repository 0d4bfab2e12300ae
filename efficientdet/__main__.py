"""The entry point of `python -m efficientdet`."""

from efficientdet.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
