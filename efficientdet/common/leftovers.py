"""Removing what a killed command left in a folder that belongs to the user."""

import re
import shutil
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from efficientdet.common.console import log, printable

_PARTIAL_NAME = re.compile(r"\.(.+)\.[0-9a-f]{8}\.partial")  # from `partial_path`


def remove_leftovers(targets: Iterable[Path]) -> None:
    """Delete the temporary files and folders of earlier attempts to write `targets`.

    Those of other targets are kept, because another command may be writing them now.
    """
    names_by_folder = defaultdict(set)
    for target in targets:
        names_by_folder[target.parent].add(target.name)
    for folder, names in names_by_folder.items():
        try:
            for path in folder.glob(".*.partial"):
                match = _PARTIAL_NAME.fullmatch(path.name)
                if match and match[1] in names:
                    if path.is_dir() and not path.is_symlink():
                        shutil.rmtree(path)
                    else:
                        path.unlink(missing_ok=True)
        except OSError as error:
            log.warning("%s", printable(f"{folder}: cannot remove an old temporary file ({error.strerror})."))
