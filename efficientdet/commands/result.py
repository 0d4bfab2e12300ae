"""What the results of the commands' functions have in common."""

import json
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, repr=False, eq=False)
class Result:
    """The result of a command."""

    _document: dict[str, Any]

    def to_dict(self) -> dict[str, Any]:
        """Return the document that the command prints with `--json`, as a new dict of plain values."""
        return json.loads(json.dumps(self._document))
