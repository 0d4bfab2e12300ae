"""Finding, reading and writing project files."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from efficientdet.config import values
from efficientdet.config.settings import parse_settings, plain_values
from efficientdet.config.yaml_text import read_yaml
from efficientdet.errors import InputError
from efficientdet.files import write_text

BUILT_IN = Path(__file__).parent / "projects"
SEARCHED = (Path("projects"), Path("configs"), BUILT_IN)


def find_project(project: str | Path) -> Path:
    try:
        typed = values.path(project)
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


def requested_settings(project: str | Path | None, flags: Mapping[str, Any]) -> dict[str, Any]:
    """The parsed settings that the user gave: flags over the project's YAML. `Settings(**these)` adds the defaults."""
    from_flags = parse_settings(flags)
    if project is None:
        return from_flags
    file = find_project(project)
    from_file = parse_settings(read_yaml(file), str(file))
    if "data" in from_file:
        from_file["data"] = file.parent / from_file["data"]
    else:
        from_file.setdefault("project_name", file.stem)
    if from_flags.keys() & {"device", "devices"}:
        from_file.pop("num_gpus", None)
    if "num_gpus" in from_flags:
        from_file.pop("devices", None)
    return from_file | from_flags


def write_project(file: Path, settings: Mapping[str, Any]) -> None:
    """A project file that `-p` accepts from any folder."""
    plain = plain_values(settings)
    for key in ("output", "resume"):
        plain.pop(key, None)
    # Lists stay on one line. With none among the values, that style would put the whole file in braces.
    style = None if any(isinstance(value, list | dict) for value in plain.values()) else False
    write_text(file, yaml.safe_dump(plain, sort_keys=False, allow_unicode=True, default_flow_style=style, width=120))
