"""Parsers for the values of settings.

A parser takes text from a flag or a YAML file, or a Python value. It returns the parsed value, or raises a ValueError
that says what was expected.
"""

import ast
import json
import math
import operator
import os
import re
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, Final

from efficientdet.config.sizes import SIZES
from efficientdet.errors import InputError

Parser = Callable[[Any], Any]

AUTO: Final = "auto"
BOOLEAN_WORDS = {
    "true": True,
    "yes": True,
    "on": True,
    "1": True,
    "false": False,
    "no": False,
    "off": False,
    "0": False,
}
MIN_IMAGE_SIDE, MAX_IMAGE_SIDE = 32, 8192
MAX_TILE = 2**31 - 1  # Image sizes are int32.
MAX_ANCHOR_FACTORS = 16
MAX_EXPRESSION_LENGTH = 2000
MAX_EXPRESSION_DEPTH = 32

_BINARY_OPERATORS: dict[type, Callable[[float, float], float]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: math.pow,  # Floats overflow immediately. Integers would try to compute 9 ** 9 ** 9.
}
_EXPECTED_ARITHMETIC = "expected numbers, lists and the operators + - * / **"


def parse_value(name: str, value: object, parse: Parser) -> Any:
    """Return `parse(value)`, or raise an InputError about the argument `name`."""
    try:
        return parse(value)
    except ValueError as error:
        raise InputError(f"{name} cannot be {value!r:.80}: {error}.") from None


def text(value: Any) -> str:
    """Parse `value` as a string that is not blank."""
    if isinstance(value, list | tuple | dict) or not str(value).strip():
        raise ValueError("expected a name")
    return str(value)


def boolean(value: Any) -> bool:
    """Parse `value` as one of `BOOLEAN_WORDS`, in upper or lower case."""
    word = str(value).strip().lower()
    if word not in BOOLEAN_WORDS:
        raise ValueError("expected True or False")
    return BOOLEAN_WORDS[word]


def integer(low: int, high: int = 2**32 - 1) -> Parser:
    """Return a parser for integers from `low` to `high`, inclusive."""

    def parse(value: Any) -> int:
        result = _to_float(value)
        if not (result.is_integer() and low <= result <= high):
            raise ValueError(f"expected an integer from {low} to {high}")
        return int(result)

    return parse


def number(low: float, high: float = math.inf, *, above: bool = False) -> Parser:
    """Return a parser for finite floats from `low` to `high`, inclusive. With `above`, `low` itself is excluded."""

    def parse(value: Any) -> float:
        expected = f"expected a number {'above' if above else 'of at least'} {low:g}"
        expected += f" and at most {high:g}" if high < math.inf else ""
        result = _to_float(value)
        if not (math.isfinite(result) and low <= result <= high) or (above and result == low):
            raise ValueError(expected)
        return result

    return parse


def choice(*options: str) -> Parser:
    """Return a parser that accepts one of the lowercase `options`, in upper or lower case."""

    def parse(value: Any) -> str:
        word = str(value).strip().lower()
        if word not in options:
            raise ValueError(f"expected one of {', '.join(options)}")
        return word

    return parse


def model(value: Any) -> str:
    """Parse `value` as a model size, such as `d0`, `Lite2`, `efficientdet-lite2` or effdet's `tf_efficientdet_d0`."""
    name = re.sub(r"^(tf_)?efficientdet[-_]", "", str(value).strip().lower())
    if name not in SIZES:
        hint = ". To load a file, use -w (weights)" if re.search(r"[./\\]", name) else ""
        raise ValueError(f"expected one of {', '.join(SIZES)}{hint}")
    return name


def path(value: Any) -> Path:
    """Parse `value` as a path. `~` is expanded, and Windows backslashes work on every system."""
    string = text(value)
    if any(ord(character) < 32 for character in string):
        raise ValueError("a path cannot contain control characters; in YAML, put a Windows path in single quotes")
    if os.sep == "/" and "\\" in string and not os.path.lexists(string):
        string = string.replace("\\", "/")
    return Path(os.path.expanduser(string))  # noqa: PTH111  (Path.expanduser raises on an unknown user)


def paths(value: Any) -> Path | tuple[Path, ...]:
    """Parse `value` as a path or a list of paths. A list of one path gives that path."""
    items = value if isinstance(value, list | tuple) else [value]
    if not items or any(
        item is None or isinstance(item, list | tuple | dict) or not str(item).strip() for item in items
    ):
        raise ValueError("expected a path or a list of paths")
    result = tuple(dict.fromkeys(map(path, items)))
    return result[0] if len(result) == 1 else result


def paths_or_none(value: Any) -> Path | tuple[Path, ...]:
    """Parse `value` as for `paths`. `none` gives no paths, which overrides those of a project or a checkpoint."""
    return () if _is_none(value) else paths(value)


def path_or_none(value: Any) -> Path | tuple[()]:
    """Parse `value` as one path, or as `none` as for `paths_or_none`."""
    return () if _is_none(value) else path(value)


def _is_none(value: Any) -> bool:
    return value.strip().lower() == "none" if isinstance(value, str) else value in ([], (), False)


def path_or_boolean(value: Any) -> Path | bool:
    """Parse `value` as True, False or a path, as `--resume` needs."""
    return boolean(value) if isinstance(value, bool | str) and str(value).lower() in ("true", "false") else path(value)


def device(value: Any) -> str:
    """Parse `value` as a torch device name, `auto`, or the index of a GPU."""
    word = str(value).strip().lower()
    if word.isdecimal():  # YAED selects a GPU by its index.
        return f"cuda:{word}"
    if not re.fullmatch(r"[a-z]+(:\d+)?", word):
        raise ValueError("expected auto, cpu, cuda, cuda:1, mps or another torch device name")
    return word


def image_size(value: Any) -> tuple[int, int]:
    """Parse `value`, which is `N`, `WxH` or a list, into (width, height)."""
    parts = value if isinstance(value, list | tuple) else re.split("[x×]", str(value).lower())
    sides = [_to_float(part) for part in parts]
    if len(sides) not in (1, 2) or not all(
        side.is_integer() and MIN_IMAGE_SIDE <= side <= MAX_IMAGE_SIDE for side in sides
    ):
        raise ValueError(f"expected N or WxH, with sides from {MIN_IMAGE_SIDE} to {MAX_IMAGE_SIDE}")
    return int(sides[0]), int(sides[-1])


def tile(value: Any) -> int:
    """Parse `value` as the side of a tile in pixels, or as 0 for no tiling."""
    try:
        return 0 if _to_float(value) == 0 else integer(MIN_IMAGE_SIDE, MAX_TILE)(value)
    except ValueError:
        raise ValueError(f"expected a number of pixels, at least {MIN_IMAGE_SIDE}, or 0 for no tiles") from None


def or_auto(parser: Parser) -> Parser:
    """Return a parser that accepts `AUTO` and what `parser` does, for a setting whose default is not `auto`."""

    def parse(value: Any) -> Any:
        if isinstance(value, str) and value.strip().lower() == AUTO:
            return AUTO
        try:
            return parser(value)
        except ValueError as error:
            raise ValueError(f"{error}, or {AUTO}") from None

    return parse


def duration(value: Any) -> float:
    """Parse `value`, such as `90`, `45s`, `1h30m`, `2d` or `HH:MM:SS`, into seconds."""
    string = str(value).lower().replace(" ", "")
    part = r"(\d+(?:\.\d+)?)([dhms])"
    if match := re.fullmatch(r"(\d+):(\d\d):(\d\d)", string):
        string = "{}h{}m{}s".format(*match.groups())
    elif string[-1:].isdigit() and not re.search("[dhms]", string):
        string += "s"
    if not re.fullmatch(f"(?:{part})+", string):
        raise ValueError("expected a duration such as 90s, 45m or 1h30m")
    seconds_per_unit = {"d": 86400, "h": 3600, "m": 60, "s": 1}
    return number(0, above=True)(sum(float(count) * seconds_per_unit[unit] for count, unit in re.findall(part, string)))


def optional_duration(value: Any) -> float:
    """Parse `value` as a `duration`, or as 0, which turns the setting off."""
    return 0.0 if _to_float(value) == 0 else duration(value)


def format_duration(seconds: float) -> str:
    """Return `seconds` as text that `duration` reads, such as `1h30m`."""
    minutes, rest = divmod(round(seconds, 3), 60)
    parts = zip((*divmod(minutes, 60), round(rest, 3)), "hms", strict=True)
    return "".join(f"{count:.10g}{unit}" for count, unit in parts if count) or "0s"


def color(*, positive: bool) -> Parser:
    """Return a parser for (red, green, blue), each from 0 to 1. With `positive`, 0 is excluded."""

    def parse(value: Any) -> tuple[float, ...]:
        channels = _parse_list(value)
        if len(channels) != 3 or not all(
            isinstance(c, float) and 0 <= c <= 1 and (c or not positive) for c in channels
        ):
            raise ValueError("expected three numbers (red, green, blue) on a scale of 0 to 1")
        return tuple(channels)

    return parse


def scale_range(value: Any) -> tuple[float, float]:
    """Parse `value` as the (min, max) of a random scale factor."""
    bounds = [number(0.05, 8)(bound) for bound in _parse_list(value)]
    if len(bounds) != 2 or bounds[0] > bounds[1]:
        raise ValueError("expected [min, max], such as [0.7, 1.4]")
    return bounds[0], bounds[1]


def anchor_scales(value: Any) -> tuple[float, ...]:
    """Parse `value` as a list of anchor scales. It may contain arithmetic, such as `2 ** (1 / 3)`."""
    scales = _parse_list(value)
    if not 1 <= len(scales) <= MAX_ANCHOR_FACTORS:
        raise ValueError(f"expected a list of 1 to {MAX_ANCHOR_FACTORS} numbers")
    return tuple(map(number(0.001, 1000), scales))


def anchor_ratios(value: Any) -> tuple[tuple[float, ...], ...]:
    """Parse `value` as a list of (width, height) factors. It may contain arithmetic."""
    pairs = _parse_list(value)
    if not 1 <= len(pairs) <= MAX_ANCHOR_FACTORS or not all(isinstance(p, list) and len(p) == 2 for p in pairs):
        raise ValueError(f"expected a list of 1 to {MAX_ANCHOR_FACTORS} (width, height) pairs")
    return tuple(tuple(map(number(0.001, 1000), pair)) for pair in pairs)


def names(value: Any) -> tuple[str, ...]:
    """Parse `value`, a list, its JSON or comma-separated text, as class names. A name may be empty, but not all."""
    items = value
    if isinstance(value, str):
        items, rest = _split_json(value, "[")
        if rest or not (items and all(isinstance(name, str) for name in items)):
            items = [name.strip() for name in value.split(",")]
    if not isinstance(items, list | tuple) or any(isinstance(name, list | tuple | dict) for name in items):
        raise ValueError("expected a list of class names")
    result = tuple("" if name is None else str(name) for name in items)
    if not any(result):
        raise ValueError("expected at least one class name")
    return result


def class_map(value: Any) -> dict[str, str | None]:
    """Parse `value`, a mapping or text such as `old=new,dropped=`. A dropped class gets None, and `none` is no map.

    The text may also hold JSON objects, for names with `,` or `=`.
    """
    pairs: list[Any]
    if isinstance(value, dict):
        pairs = list(value.items())
    elif isinstance(value, str):
        pairs = [] if value.strip().lower() == "none" else _split_pairs(value)
    else:
        raise ValueError("expected a block of `old: new` lines, or OLD=NEW,...")
    result: dict[str, str | None] = {}
    for pair in pairs:
        if len(pair) != 2 or not str(pair[0]).strip() or isinstance(pair[1], list | tuple | dict):
            raise ValueError("expected one new name for each old name, as in kitten=cat. `kitten=` drops the class")
        old, new = (str(name).strip() for name in pair)
        target = None if pair[1] is None or new in ("", "~", "null") else new
        if result.setdefault(old, target) != target:
            raise ValueError(f"{old!r} is given twice, with different new names")
    return result


def mapping(value: Any) -> dict[str, Any]:
    """Check that `value` is a YAML mapping. Its contents are not parsed."""
    if not isinstance(value, dict):
        raise ValueError("expected a block of keys and values")
    return value


def _split_pairs(text: str) -> list[Any]:
    """Split `text` at the commas between its items. Each is `old=new`, or a JSON object."""
    pairs: list[Any] = []
    while text.strip():
        block, rest = _split_json(text, "{")
        if block is None:
            item, _, rest = text.partition(",")
            pairs += [item.split("=")] if item.strip() else []
        else:
            pairs += block.items()
        text = rest
    return pairs


def _split_json(text: str, bracket: str) -> tuple[Any, str]:
    """Return the JSON value that opens `text` with `bracket`, or None if there is none, and the rest of `text`."""
    text = text.strip()
    if not text.startswith(bracket):
        return None, text
    try:
        value, end = json.JSONDecoder().raw_decode(text)
    except (ValueError, RecursionError):  # A plain name may start with a bracket too.
        return None, text
    return value, text[end:]


def _to_float(value: Any) -> float:
    """Return NaN if `value` is not a number. NaN fails every range check."""
    try:
        return float(str(value))
    except ValueError:
        return math.nan


def _parse_list(value: Any) -> list[Any]:
    result = _evaluate_arithmetic(value)
    return result if isinstance(result, list) else [result]


def _evaluate_arithmetic(value: Any) -> Any:
    """Evaluate text such as `[2 ** (1 / 3), (1.4, 0.7)]`, or a list of such texts, to a float or nested lists."""
    source = " ".join(_as_text(value).split())
    if len(source) > MAX_EXPRESSION_LENGTH:
        raise ValueError(f"longer than the limit of {MAX_EXPRESSION_LENGTH} characters")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error")  # Otherwise, text such as `1if` would print a SyntaxWarning.
            tree = ast.parse(source, mode="eval")
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise ValueError(_EXPECTED_ARITHMETIC) from None
    try:
        return _evaluate_node(tree.body, 0)
    except OverflowError:
        raise ValueError("the arithmetic gives a number that is too large") from None
    except ZeroDivisionError:
        raise ValueError("the arithmetic divides by zero") from None


def _as_text(value: Any) -> str:
    """YAML splits an unquoted `[(1, 1), (1.4, 0.7)]` at every comma. Joining the parts restores the original text."""
    return f"[{', '.join(map(_as_text, value))}]" if isinstance(value, list | tuple) else str(value)


def _evaluate_node(node: ast.expr, depth: int) -> Any:
    if depth > MAX_EXPRESSION_DEPTH:
        raise ValueError(f"nested deeper than the limit of {MAX_EXPRESSION_DEPTH}")
    if isinstance(node, ast.List | ast.Tuple):
        return [_evaluate_node(item, depth + 1) for item in node.elts]
    if isinstance(node, ast.Constant) and isinstance(node.value, int | float) and not isinstance(node.value, bool):
        return float(node.value)
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.UAdd | ast.USub):
        return _evaluate_number(node.operand, depth) * (-1 if isinstance(node.op, ast.USub) else 1)
    if isinstance(node, ast.BinOp) and type(node.op) in _BINARY_OPERATORS:
        left, right = _evaluate_number(node.left, depth), _evaluate_number(node.right, depth)
        try:
            return _BINARY_OPERATORS[type(node.op)](left, right)
        except ValueError:
            raise ValueError(f"{left:g} ** {right:g} is not a real number") from None
    raise ValueError(_EXPECTED_ARITHMETIC)


def _evaluate_number(node: ast.expr, depth: int) -> float:
    result = _evaluate_node(node, depth + 1)
    if not isinstance(result, float):
        raise ValueError(_EXPECTED_ARITHMETIC)
    return result
