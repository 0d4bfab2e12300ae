"""What a search varies: the `search:` block, or a small space around the recipe's own values."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from efficientdet.config import parsers
from efficientdet.config.settings import OPTIONS, Settings, parse_settings, serialize_settings
from efficientdet.errors import InputError

MAX_CHOICES = 100
# Trials are compared at the same epochs, on the same images, by the same rules.
_MUST_AGREE = {"num_epochs", "val_interval", "es_patience", "es_min_delta", "max_detections", "load_weights"}
SEARCHABLE = tuple(
    key
    for key, option in OPTIONS.items()
    if option.group in ("Model", "Training", "Augmentation") and key not in _MUST_AGREE
)
_FORMS = "a list of choices such as [light, strong], or a range such as {low: 1e-4, high: 1e-2, log: true}"


@dataclass(frozen=True)
class Range:
    low: float  # both ends are ints for a setting that takes whole numbers
    high: float
    log: bool

    def __contains__(self, value: Any) -> bool:
        return self.low <= value <= self.high

    def __str__(self) -> str:
        return f"{self.low:g} to {self.high:g}" + (" (log)" if self.log else "")


# A list holds choices. All values are plain, as YAML and JSON hold them.
Space = dict[str, Range | list[Any]]


def parse_space(block: Mapping[str, Any], source: str = "") -> Space:
    """`source` names the file, for messages."""
    where = f"{source}: search" if source else "search"
    if not block:
        raise InputError(f"{where} is empty. Give each setting {_FORMS}, or remove the block.")
    space: Space = {}
    for typed_key, form in block.items():
        parse_settings({typed_key: None}, where)  # suggests the nearest key to an unknown one
        if (key := typed_key.strip().replace("-", "_")) not in SEARCHABLE:
            raise InputError(f"{where}: {key} has to be the same in every trial. Move it out of the block.")
        if key in space:
            raise InputError(f"{where}: {key} is given twice. Keep one.")
        if not isinstance(form, dict | list):
            raise InputError(f"{where}: {key} needs {_FORMS}. To fix it at one value, move it out of the block.")
        space[key] = _range(key, form, where) if isinstance(form, dict) else _choices(key, form, where)
    return space


def _value(key: str, typed: Any, where: str) -> Any:
    if not (parsed := parse_settings({key: typed}, where)):
        raise InputError(f"{where}: {key} cannot be {typed!r} here. Write a value; the first trial has the default.")
    return serialize_settings(parsed)[key]


def _choices(key: str, listed: list[Any], where: str) -> list[Any]:
    if not 1 <= len(listed) <= MAX_CHOICES:
        raise InputError(f"{where}: {key} has {len(listed)} choices. List 1 to {MAX_CHOICES}, or give a range.")
    choices = [_value(key, typed, where) for typed in listed]
    return [choice for place, choice in enumerate(choices) if choice not in choices[:place]]


def _range(key: str, form: dict[str, Any], where: str) -> Range:
    if not {"low", "high"} <= form.keys() <= {"low", "high", "log"}:
        raise InputError(f"{where}: {key} has the keys {str(list(form))[:80]}. A range has low, high and perhaps log.")
    low, high = _value(key, form["low"], where), _value(key, form["high"], where)
    if not is_number(low):
        raise InputError(f"{where}: {key} is not one number, so it has no range. List its choices in [brackets].")
    try:
        log = parsers.boolean(form.get("log", False))
    except ValueError as error:
        raise InputError(f"{where}: {key}: log cannot be {repr(form['log'])[:80]}: {error}.") from None
    if low >= high:
        raise InputError(f"{where}: {key} goes from {low:g} to {high:g}. Make low less than high.")
    if log and low <= 0:
        raise InputError(f"{where}: {key} starts at 0, which has no logarithm. Raise low, or remove log.")
    return Range(low, high, log)


def as_block(space: Space) -> dict[str, Any]:
    """What `parse_space` reads back."""
    return {key: vars(form) if isinstance(form, Range) else form for key, form in space.items()}


def default_space(resolved: Settings, pretrained_backbone: bool, presets_matter: bool) -> Space:
    """`resolved` has the values of the first trial, on which the ranges are centered."""
    space: Space = {}
    if lr := resolved.lr:
        space["lr"] = Range(rounded(lr / 4), rounded(lr * 4), log=True)
    if (factor := resolved.backbone_lr_factor) and pretrained_backbone and not resolved.head_only:
        space["backbone_lr_factor"] = Range(rounded(factor / 4), rounded(max(min(factor * 4, 1.0), factor)), log=True)
    if decay := resolved.weight_decay:
        space["weight_decay"] = Range(rounded(decay / 5), rounded(decay * 5), log=True)
    if presets_matter:
        space["augment"] = ["none", "light", "strong"]
    return space


def without(mapping: Mapping[str, Any], keys: Collection[str]) -> dict[str, Any]:
    return {key: value for key, value in mapping.items() if key not in keys}


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def rounded(value: float) -> float:
    return float(f"{value:.3g}")


def format_value(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(format_value, value))}]"
    return "-" if value is None else format(value, "g") if isinstance(value, float) else str(value)


def format_space(space: Space) -> str:
    return "\n".join(f"  {key}: {format_value(form)}" for key, form in space.items())
