"""Where a checkpoint or an export comes from: its dataset, its score, its date and the release that wrote it.

Exports are given to other people, so nothing here is a path or a user name. This module does not import torch.
"""

import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, fields, replace
from datetime import datetime, timezone
from itertools import pairwise
from pathlib import Path
from typing import Any

from efficientdet import __version__
from efficientdet.common.console import log
from efficientdet.common.files import read_text
from efficientdet.config.model_paths import BEST, METRICS
from efficientdet.config.settings import as_paths, dataset_name, parse_settings
from efficientdet.errors import InputError
from efficientdet.model.spec import ModelSpec

_SCORED_SETTINGS = ("image_size", "tile", "max_detections", "nms_threshold")
_PARENTS_OF_HOMES = ("home", "users")


@dataclass(frozen=True)
class Provenance:
    """The fields are stored keys. None means unknown."""

    dataset: str | None = None  # the name of each source, joined with " + "
    AP: float | None = None  # the mAP50-95 of exactly these weights on the dataset's validation split
    AP50: float | None = None
    caveat: str | None = None  # why that is no fair estimate for new images, if it is not
    date: str | None = None  # when the file was written: ISO 8601, in UTC
    version: str | None = None  # of the package that wrote it

    @classmethod
    def now(cls, data: Any = None) -> "Provenance":
        """Return that of a file that is written now. `data` is the value of the setting that names its dataset."""
        date = datetime.now(timezone.utc).isoformat(timespec="seconds")
        return cls(dataset=_public_name(data), date=date, version=__version__)

    def with_score(self, metrics: Mapping[str, Any], caveat: str | None = None) -> "Provenance":
        """Return a copy with the `AP` and the `AP50` in `metrics`, and their `caveat`."""
        return replace(self, AP=float(metrics["AP"]), AP50=float(metrics["AP50"]), caveat=caveat or None)

    def after_changes(self, validated: ModelSpec, exported: ModelSpec) -> "Provenance":
        """Return a copy whose caveat names the settings that differ between the `validated` and `exported` model."""
        changed = [key for key in _SCORED_SETTINGS if getattr(validated, key) != getattr(exported, key)]
        if self.AP is None or not changed:
            return self
        caveat = f"{self.caveat or ''} It was measured with another {' and '.join(changed)} than this export has."
        return replace(self, caveat=caveat.strip())

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as plain values."""
        return asdict(self)


def read_provenance(stored: Any, file: Path) -> Provenance | None:
    """Rebuild `stored`, the result of `Provenance.to_dict` in `file`. It is None in the files of release 0.1.0."""
    if stored is None:
        return None
    if isinstance(stored, Mapping):
        values = {field.name: stored.get(field.name) for field in fields(Provenance)}
        types: dict[str, Any] = {field.name: field.type for field in fields(Provenance)}
        if all(isinstance(value, types[name]) for name, value in values.items()):
            return Provenance(**values)
    raise InputError(f"{file}: the file is damaged, because it has no usable 'provenance'. Restore it.")


def recover_provenance(
    path: Path, step: int, settings: Mapping[str, Any], training: Mapping[str, Any] | None
) -> Provenance:
    """Return what is known of a checkpoint that stores no provenance.

    Args:
        path: The file. If it is a run's best.pth, the score is in the metrics.jsonl beside it.
        step: Its step.
        settings: The settings in it.
        training: Its state for resuming, which includes all validations.
    """
    provenance = Provenance(dataset=_public_name(settings.get("data")))
    log_file = path.with_name(METRICS)
    try:
        validations: Iterable[Mapping[str, Any]] = ()
        if training is not None:
            validations = training["state"]["history"]
        elif settings and path.name == BEST and log_file.is_file():
            validations = map(json.loads, filter(str.strip, read_text(log_file).splitlines()))
        for metrics in validations:
            if metrics["step"] == step:
                provenance = provenance.with_score(metrics)
    except (InputError, KeyError, RecursionError, TypeError, ValueError) as error:
        log.info("The score of %s is unknown, because the log of its validations is damaged (%s).", path, error)
    return provenance


def _public_name(data: Any) -> str | None:
    """A dataset that lies directly in a home folder would be named after its user, so it gets no name."""
    names = []
    for source in as_paths(parse_settings({"data": data}).get("data")):
        users = {Path(os.path.expanduser("~")).name}  # noqa: PTH111  (Path.home raises if there is none)
        users |= {name for parent, name in pairwise(source.resolve().parts) if parent.lower() in _PARENTS_OF_HOMES}
        name = dataset_name(source)
        names.append("unnamed" if name in users or not name else name)
    return " + ".join(names) or None
