"""Generates the reference of settings: `python -m efficientdet.config.generate_docs > docs/settings.md`."""

from itertools import groupby

from efficientdet.config.settings import OPTIONS, aliases_of, describe_default

_INTRODUCTION = """\
# Settings

<!-- Generated: python -m efficientdet.config.generate_docs > docs/settings.md -->

Each setting is a flag of `train` (`--batch_size 16` or `--batch-size 16`), a key of the project's YAML file
(`batch_size: 16`) and an argument of `efficientdet.train`. A flag overrides the YAML file, which overrides the default.
A boolean flag takes `True` or `False`, and means `True` without a value. [better-results.md](better-results.md)
explains how `auto` values are chosen.

An alias, such as `epochs` for `num_epochs`, works in all three places and in the `search:` block. Saved files always
use the main name. The flag `--half` means `--precision fp16`, and `--half False` means `--precision fp32`.

If a flag is given twice with different values, the last value is used, with a warning. In one YAML file or one Python
call, two different values for a setting are an error. Only `--data` and `--class_map` keep every value.

`model` and `compound_coef` (`-c`) both name the model size. A flag for either one overrides both in the YAML file. In
one command line, file or call, they must agree.

`-p NAME` looks for `NAME.yml` or `NAME.yaml` in `projects/`, then in `configs/`, then among the built-in projects
(`shapes`, `coco`). `-p FILE` takes a path. With `--data DIR`, no YAML file is needed.

The last column says what happens if you change the setting when you resume a run:

- *free*: the run continues with the new value.
- *stage*: the run starts a new [stage](training.md#stages).
- *fixed*: the setting cannot change. Start a new run instead.
"""


def settings_page() -> str:
    """Return the text of docs/settings.md."""
    lines = [_INTRODUCTION]
    for group, keys in groupby(OPTIONS, lambda key: OPTIONS[key].group):
        lines += [f"## {group}\n", "| Setting | Value | Default | Meaning | On resume |", "|---|---|---|---|---|"]
        for key in keys:
            option = OPTIONS[key]
            names = ", ".join(f"`{name}`" for name in (key, *aliases_of(key), option.short) if name)
            cells = (names, f"`{option.metavar}`", describe_default(key), option.help, option.change)
            lines.append("| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    print(settings_page(), end="")
