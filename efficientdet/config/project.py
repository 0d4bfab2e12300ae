"""Finding, reading and writing project files (YAML), and merging them with flags."""

import os
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from efficientdet.common.files import write_text
from efficientdet.config import parsers
from efficientdet.config.model_paths import best_of_run
from efficientdet.config.settings import Settings, as_paths, override_settings, parse_settings, serialize_settings
from efficientdet.config.yaml_loader import read_yaml
from efficientdet.errors import InputError

BUILTIN_PROJECTS = Path(__file__).parent / "projects"
SEARCH_FOLDERS = (Path("projects"), Path("configs"), BUILTIN_PROJECTS)


def find_project(project: str | Path) -> Path:
    """Return the YAML file of `project`, which is a path or the name of a file in `SEARCH_FOLDERS`."""
    path = parsers.parse_value("The project", str(project), parsers.path)
    candidates = [folder / f"{path}{suffix}" for folder in SEARCH_FOLDERS for suffix in (".yml", ".yaml", "")]
    if file := next(filter(os.path.isfile, [path, *candidates]), None):
        return file
    if os.path.isdir(path):  # noqa: PTH112  (Path.is_dir raises on a long name)
        raise InputError(f"{project} is a folder, not a project file. For a dataset, use --data.")
    known = sorted({file.stem for folder in SEARCH_FOLDERS for file in folder.glob("*.y*ml")})
    raise InputError(
        f"No project {str(project)!r} was found: it is not a file, and is not in projects/ or configs/. "
        f"Known projects: {', '.join(known)}."
    )


@dataclass(frozen=True)
class TrainRequest:
    """The settings that the user gave to `train` or `tune`. The project file is read once, and every rank gets this."""

    values: dict[str, Any]  # the parsed settings; flags override the project file
    flag_keys: frozenset[str]  # the names of the settings that came from flags
    project_values: dict[str, Any]  # the project file alone, serialized
    start_time: float = field(default_factory=time.time)

    @classmethod
    def load(cls, project: str | Path | None, flags: Mapping[str, Any]) -> "TrainRequest":
        """Parse `flags`, and read the `project`, which is a file or a name as for `-p`."""
        from_flags = parse_settings(flags)
        from_file = _read_project(project)
        values = _merge(from_file, from_flags)
        for key in ("load_weights", "teacher"):
            if values.get(key) and (key, str(values[key])) != ("load_weights", "last"):
                values[key] = best_of_run(values[key])
        return cls(values, frozenset(from_flags), serialize_settings(from_file))

    @property
    def settings(self) -> Settings:
        """The given values, with defaults for the other settings."""
        return Settings(**self.values)


def load_settings(project: str | Path | None, flags: Mapping[str, Any]) -> dict[str, Any]:
    """Return the parsed settings of `project`, overridden by `flags`. `Settings(**result)` adds the defaults."""
    return TrainRequest.load(project, flags).values


def write_project(file: Path, settings: Mapping[str, Any]) -> None:
    """Write `settings` to `file`, as a project file that `-p` accepts from any working directory."""
    serialized = serialize_settings({key: value for key, value in settings.items() if key not in ("output", "resume")})
    if serialized.get("compound_coef") is not None:
        serialized.pop("model", None)  # With both, an edit of one would contradict the other.
    # None keeps each list on one line. If there is no list or dict, it would put the whole file in braces.
    flow_style = None if any(isinstance(value, list | dict) for value in serialized.values()) else False
    write_text(
        file, yaml.safe_dump(serialized, sort_keys=False, allow_unicode=True, default_flow_style=flow_style, width=120)
    )


def _read_project(project: str | Path | None) -> dict[str, Any]:
    if project is None:
        return {}
    file = find_project(project)
    values = parse_settings(read_yaml(file), str(file))
    for key in values.keys() & {"data", "train_only", "fixes", "unlabeled", "teacher"}:
        values[key] = parsers.paths_or_none([file.parent / path for path in as_paths(values[key])])
    if "data" in values:
        return values
    return values | {"project_name": values.get("project_name", file.stem)}


def _merge(from_file: dict[str, Any], from_flags: dict[str, Any]) -> dict[str, Any]:
    """Flags override the file. A flag that selects devices also overrides the file's other keys for selecting them."""
    replaced = {"num_gpus": bool(from_flags.keys() & {"device", "devices"}), "devices": "num_gpus" in from_flags}
    return override_settings({key: value for key, value in from_file.items() if not replaced.get(key)}, from_flags)
