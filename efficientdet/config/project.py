"""Finding, reading and writing project files."""

import os
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from efficientdet.common.files import write_text
from efficientdet.config import parsers
from efficientdet.config.settings import Settings, parse_settings, serialize_settings
from efficientdet.config.yaml_loader import read_yaml
from efficientdet.errors import InputError

BUILT_IN = Path(__file__).parent / "projects"
SEARCHED = (Path("projects"), Path("configs"), BUILT_IN)


def find_project(project: str | Path) -> Path:
    try:
        typed = parsers.path(project)
    except ValueError as error:
        raise InputError(f"The project cannot be {str(project)!r}: {error}.") from None
    named = [folder / f"{typed}{suffix}" for folder in SEARCHED for suffix in (".yml", ".yaml", "")]
    if file := next(filter(os.path.isfile, [typed, *named]), None):
        return file
    if os.path.isdir(typed):  # noqa: PTH112  (Path.is_dir raises on a long name)
        raise InputError(f"{project} is a folder, not a project file. For a dataset, use --data.")
    known = sorted({file.stem for folder in SEARCHED for file in folder.glob("*.y*ml")})
    raise InputError(
        f"No project {str(project)!r}: it is not a file, and is not in projects/ or configs/. "
        f"Known projects: {', '.join(known)}."
    )


@dataclass(frozen=True)
class TrainRequest:
    """What the user asked of `train` or `tune`. The project file is read once, and this is sent to every rank."""

    values: dict[str, Any]  # the parsed flags over the parsed project file
    flag_keys: frozenset[str]  # the settings that flags gave
    project_values: dict[str, Any]  # the project file alone, serialized
    start_time: float = field(default_factory=time.time)

    @classmethod
    def load(cls, project: str | Path | None, flags: Mapping[str, Any]) -> "TrainRequest":
        """Parse `flags`, and read the `project`, which is a file or a name as for `-p`."""
        from_flags = parse_settings(flags)
        from_file = _read_project(project)
        return cls(_merge(from_file, from_flags), frozenset(from_flags), serialize_settings(from_file))

    @property
    def settings(self) -> Settings:
        """The values, with the defaults of the other settings."""
        return Settings(**self.values)


def load_settings(project: str | Path | None, flags: Mapping[str, Any]) -> dict[str, Any]:
    """Return the parsed `flags` over the settings of the `project`. `Settings(**these)` adds the defaults."""
    return TrainRequest.load(project, flags).values


def _read_project(project: str | Path | None) -> dict[str, Any]:
    if project is None:
        return {}
    file = find_project(project)
    values = parse_settings(read_yaml(file), str(file))
    if "data" in values:
        return values | {"data": file.parent / values["data"]}
    return values | {"project_name": values.get("project_name", file.stem)}


def _merge(from_file: dict[str, Any], from_flags: dict[str, Any]) -> dict[str, Any]:
    """A flag that chooses devices also replaces the file's other way of choosing them."""
    replaced = {"num_gpus": bool(from_flags.keys() & {"device", "devices"}), "devices": "num_gpus" in from_flags}
    return {key: value for key, value in from_file.items() if not replaced.get(key)} | from_flags


def write_project(file: Path, settings: Mapping[str, Any]) -> None:
    """A project file that `-p` accepts from any folder."""
    plain = serialize_settings(settings)
    for key in ("output", "resume"):
        plain.pop(key, None)
    # Lists stay on one line. With none among the values, that style would put the whole file in braces.
    style = None if any(isinstance(value, list | dict) for value in plain.values()) else False
    write_text(file, yaml.safe_dump(plain, sort_keys=False, allow_unicode=True, default_flow_style=style, width=120))
