"""The reference page of settings. `python -m efficientdet.config.reference > docs/settings.md` writes it."""

from itertools import groupby

from efficientdet.config.settings import DEFAULTS, OPTIONS

_INTRODUCTION = """\
# Settings

<!-- Generated: python -m efficientdet.config.reference > docs/settings.md -->

Each setting is a flag of `train` (`--batch_size 16` or `--batch-size 16`), a key of the project's YAML
(`batch_size: 16`) and an argument of `efficientdet.train`. A flag beats the YAML, which beats the default. A boolean
flag stands bare or takes `True` or `False`. [better-results.md](better-results.md) has the rules behind `auto`.

`-p NAME` finds `NAME.yml` or `NAME.yaml` in `projects/`, then `configs/`, then among the built-in projects (`shapes`,
`coco`). `-p FILE` takes a path. `--data DIR` needs no YAML.

The last column says what a new value does to a run that is resumed: it is *free* to change, it starts a new *stage*
([training.md](training.md#stages)), or it is *fixed* and needs a new run.
"""


def default_text(key: str) -> str:
    default = getattr(DEFAULTS, key)
    return OPTIONS[key].unset if default is None else f"{default:g}" if isinstance(default, float) else str(default)


def settings_page() -> str:
    lines = [_INTRODUCTION]
    for group, keys in groupby(OPTIONS, lambda key: OPTIONS[key].group):
        lines += [f"## {group}\n", "| Setting | Value | Default | Meaning | On resume |", "|---|---|---|---|---|"]
        for key in keys:
            option = OPTIONS[key]
            name = f"`{key}`" + (f", `{option.short}`" if option.short else "")
            cells = (name, f"`{option.metavar}`", default_text(key), option.help, option.change)
            lines.append("| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    print(settings_page(), end="")
