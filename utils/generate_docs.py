"""Write docs/settings.md from the settings, and docs/api.md from the docstrings of the public API.

python utils/generate_docs.py
"""

import inspect
import re
from itertools import groupby
from pathlib import Path

import efficientdet
from efficientdet.config.settings import OPTIONS, aliases_of, describe_default

DOCS = Path(__file__).resolve().parents[1] / "docs"
NOTICE = "<!-- Generated: python utils/generate_docs.py -->"
SETTINGS_INTRODUCTION = """\
Each setting is a flag of `train` (`--batch_size 16` or `--batch-size 16`), a key of the project's YAML file
(`batch_size: 16`) and an argument of `efficientdet.train`. A flag overrides the YAML file. A boolean flag without a
value means `True`. `--half` means `--precision fp16`, and `--half False` means `--precision fp32`.
[Better results](better-results.md) explains the `auto` values.

An alias, such as `epochs`, works everywhere, but saved files use the main name. If a flag is given twice, the last
value is used, except for `--class_map` and the flags that take a list of paths. In one YAML file or Python call, two
different values are an error. A flag for `model` or `compound_coef` overrides both in the YAML file.

`-p` takes a path, or a `NAME`: it looks for `NAME.yml` or `NAME.yaml` in `projects/`, then in `configs/`, then among
the built-in projects (`shapes`, `coco`). In a YAML file, `data`, `train_only`, `fixes`, `unlabeled` and `teacher` are
relative to that file. Other paths are relative to the working folder.

When you resume a run, a *fixed* setting cannot change, and changing a *stage* setting starts a new
[stage](training.md#stages). The others can change freely."""

# Each name of `efficientdet.__all__`, with the methods and properties that users may rely on.
API = {
    "Training": {"train": [], "Run": ["best", "last"]},
    "Prediction": {
        "load": [],
        "Detector": ["predict", "predict_stream"],
        "Detections": ["to_dict", "to_supervision", "draw"],
        "Detection": [],
    },
    "The other commands": {
        "check": [],
        "CheckResult": [],
        "evaluate": [],
        "EvaluationResult": [],
        "compare": [],
        "ComparisonResult": [],
        "export": [],
        "ExportResult": [],
        "select": [],
        "SelectionResult": [],
        "info": [],
        "InfoResult": [],
    },
    "Custom training loops": {
        "create_model": [],
        "save": [],
        "CocoDataset": [],
        "Augmenter": [],
        "Resizer": [],
        "Normalizer": [],
        "CustomDataParallel": [],
    },
    "Errors": {"EfficientDetError": [], "InputError": [], "TrainingError": [], "Interrupted": []},
}
# Users get instances of the other classes from a function, so their constructors are private.
CONSTRUCTED_BY_USERS = API["Custom training loops"]


def settings_page() -> str:
    """Return the text of docs/settings.md."""
    parts = ["# Settings", NOTICE, SETTINGS_INTRODUCTION]
    for group, keys in groupby(OPTIONS, lambda key: OPTIONS[key].group):
        rows = ["| Setting | Default | Meaning |", "|---|---|---|", *map(setting_row, keys)]
        parts += [f"## {group}", "\n".join(rows)]
    return "\n\n".join(parts) + "\n"


def setting_row(key: str) -> str:
    """Return the table row of one setting."""
    option = OPTIONS[key]
    other_names = [f"`{name}`" for name in (*aliases_of(key), option.short) if name]
    names = ", ".join([f"`{key} {option.metavar}`", *other_names])
    if option.change != "free":
        names += f" (*{option.change}*)"
    cells = (names, describe_default(key), option.help)
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def api_page() -> str:
    """Return the text of docs/api.md."""
    parts = ["# Python API", NOTICE, "Import these names from `efficientdet`. Everything else is private."]
    for section, names in API.items():
        parts.append(f"## {section}")
        for name, members in names.items():
            value = getattr(efficientdet, name)
            parts.append(f"### {name}")
            docstring = inspect.getdoc(value)
            if inspect.isfunction(value) or name in CONSTRUCTED_BY_USERS:
                parts.append(f"`{name}{parameters(value)}`")
            elif issubclass(value, tuple):
                parts.append(f"`{name}({', '.join(value._fields)})`")
            else:
                docstring = re.sub(r"\nArgs:\n(    .*\n?)+", "", docstring).strip()
            parts.append(markdown(docstring))
            parts += [describe_member(value, member) for member in members]
    return "\n\n".join(parts) + "\n"


def describe_member(owner: type, name: str) -> str:
    """Return the paragraph about a method or a property."""
    member = getattr(owner, name)
    call = parameters(member) if callable(member) else ""
    return f"`{name}{call}`: {markdown(inspect.getdoc(member))}"


def parameters(function) -> str:
    """Return the parameters of `function` in parentheses, with their defaults and without their types."""
    found = inspect.signature(function).parameters.values()
    untyped = [parameter.replace(annotation=parameter.empty) for parameter in found if parameter.name != "self"]
    return str(inspect.Signature(untyped))


def markdown(docstring: str) -> str:
    """Convert a Google-style docstring: the entries of each section become a list, with aliases beside their names."""
    text = re.sub(r"\n {8,}", " ", docstring)
    for line, alias, name in re.findall(r"(\n    (\w+): An alias of `(\w+)`\.)", text):
        text = text.replace(line, "").replace(f"\n    {name}:", f"\n    {name}` or `{alias}:")
    text = re.sub(r"^    ([*\w,` ]+):", r"- `\1`:", text, flags=re.MULTILINE)
    text = re.sub(r"^(Args|Attributes):\n", "", text, flags=re.MULTILINE)
    text = re.sub(r"^(\w+:)\n(?=-)", r"\1\n\n", text, flags=re.MULTILINE)
    text = re.sub(r"^(Returns|Yields):\n +", r"\1: ", text, flags=re.MULTILINE)
    return re.sub(r"docs/([\w-]+\.md)", r"[\1](\1)", text)


GENERATED_PAGES = {"settings.md": settings_page, "api.md": api_page}

if __name__ == "__main__":
    for file_name, generate in GENERATED_PAGES.items():
        (DOCS / file_name).write_text(generate(), encoding="utf-8")
