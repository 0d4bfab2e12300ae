"""Parsers for settings. Each takes typed text or a Python value, and raises ValueError with the mend."""

import ast
import math
import operator
import os
import re
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

Parser = Callable[[Any], Any]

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
MAX_ANCHOR_FACTORS = 16


def text(value: Any) -> str:
    if isinstance(value, list | tuple | dict) or not str(value).strip():
        raise ValueError("expected a name")
    return str(value)


def boolean(value: Any) -> bool:
    word = str(value).strip().lower()
    if word not in BOOLEAN_WORDS:
        raise ValueError("expected True or False")
    return BOOLEAN_WORDS[word]


def _finite(value: Any, expected: str) -> float:
    try:
        result = float(str(value))
    except ValueError:
        raise ValueError(expected) from None
    if not math.isfinite(result):
        raise ValueError(expected)
    return result


def integer(low: int, high: int = 2**32 - 1) -> Parser:
    def parse(value: Any) -> int:
        expected = f"expected a whole number from {low} to {high}"
        result = _finite(value, expected)
        if result != int(result) or not low <= result <= high:
            raise ValueError(expected)
        return int(result)

    return parse


def number(low: float, high: float = math.inf, *, above: bool = False) -> Parser:
    def parse(value: Any) -> float:
        expected = f"expected a number {'above' if above else 'of at least'} {low:g}"
        expected += f" and at most {high:g}" if high < math.inf else ""
        result = _finite(value, expected)
        if not low <= result <= high or (above and result == low):
            raise ValueError(expected)
        return result

    return parse


def choice(*options: str) -> Parser:
    def parse(value: Any) -> str:
        word = str(value).strip().lower()
        if word not in options:
            raise ValueError(f"expected one of {', '.join(options)}")
        return word

    return parse


def path(value: Any) -> Path:
    typed = text(value)
    if any(ord(character) < 32 for character in typed):
        raise ValueError("a path cannot hold control characters; in YAML, put a Windows path in single quotes")
    if os.sep == "/" and "\\" in typed and not os.path.lexists(typed):
        typed = typed.replace("\\", "/")
    return Path(os.path.expanduser(typed))  # noqa: PTH111  (Path.expanduser raises on an unknown user)


def run_or_switch(value: Any) -> Path | bool:
    """`--resume` stands alone or names a run."""
    return boolean(value) if isinstance(value, bool | str) and str(value).lower() in ("true", "false") else path(value)


def device(value: Any) -> str:
    word = str(value).strip().lower()
    if word.isdecimal():  # YAED names a GPU by its number
        return f"cuda:{word}"
    if not re.fullmatch(r"[a-z]+(:\d+)?", word):
        raise ValueError("expected auto, cpu, cuda, cuda:1, mps or another of torch's device names")
    return word


def image_size(value: Any) -> tuple[int, int]:
    """Width and height."""
    sides = list(value) if isinstance(value, list | tuple) else re.split("[x×]", str(value).lower())
    expected = f"expected N or WxH, with sides from {MIN_IMAGE_SIDE} to {MAX_IMAGE_SIDE}"
    if len(sides) not in (1, 2):
        raise ValueError(expected)
    side = integer(MIN_IMAGE_SIDE, MAX_IMAGE_SIDE)
    try:
        return side(sides[0]), side(sides[-1])
    except ValueError:
        raise ValueError(expected) from None


def duration(value: Any) -> float:
    """Seconds, from `90`, `45s`, `1h30m`, `2d` or `HH:MM:SS`."""
    typed = str(value).lower().replace(" ", "")
    part = r"(\d+(?:\.\d+)?)([dhms])"
    if clock := re.fullmatch(r"(\d+):(\d\d):(\d\d)", typed):
        typed = "{}h{}m{}s".format(*clock.groups())
    elif typed[-1:].isdigit() and not re.search("[dhms]", typed):
        typed += "s"
    if not re.fullmatch(f"(?:{part})+", typed):
        raise ValueError("expected a duration such as 90s, 45m or 1h30m")
    units = {"d": 86400, "h": 3600, "m": 60, "s": 1}
    return number(0, above=True)(sum(float(count) * units[unit] for count, unit in re.findall(part, typed)))


def _listed(value: Any) -> list[Any]:
    found = _evaluate_arithmetic(value)
    return found if isinstance(found, list) else [found]


def color(*, above: bool) -> Parser:
    def parse(value: Any) -> tuple[float, ...]:
        channels = _listed(value)
        if len(channels) != 3 or not all(isinstance(c, float) and 0 <= c <= 1 and (c or not above) for c in channels):
            raise ValueError("expected three numbers (red, green, blue) on a scale of 0 to 1")
        return tuple(channels)

    return parse


def scale_range(value: Any) -> tuple[float, float]:
    ends = [number(0.05, 8)(end) for end in _listed(value)]
    if len(ends) != 2 or ends[0] > ends[1]:
        raise ValueError("expected [smallest, largest], such as [0.7, 1.4]")
    return ends[0], ends[1]


def anchor_scales(value: Any) -> tuple[float, ...]:
    scales = _listed(value)
    if not 1 <= len(scales) <= MAX_ANCHOR_FACTORS:
        raise ValueError(f"expected a list of 1 to {MAX_ANCHOR_FACTORS} numbers")
    return tuple(map(number(0.001, 1000), scales))


def anchor_ratios(value: Any) -> tuple[tuple[float, ...], ...]:
    pairs = _listed(value)
    if not 1 <= len(pairs) <= MAX_ANCHOR_FACTORS or not all(isinstance(p, list) and len(p) == 2 for p in pairs):
        raise ValueError(f"expected a list of 1 to {MAX_ANCHOR_FACTORS} (width, height) pairs")
    return tuple(tuple(map(number(0.001, 1000), pair)) for pair in pairs)


def names(value: Any) -> tuple[str, ...]:
    listed = [name.strip() for name in value.split(",")] if isinstance(value, str) else value
    if not isinstance(listed, list | tuple) or any(isinstance(name, list | tuple | dict) for name in listed):
        raise ValueError("expected a list of class names")
    result = tuple("" if name is None else str(name) for name in listed)
    if not any(result):
        raise ValueError("expected at least one class name")
    return result


def mapping(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError("expected a block of keys and values")
    return value


MAX_EXPRESSION_LENGTH = 2000
MAX_EXPRESSION_DEPTH = 32

_BINARY: dict[type, Callable[[float, float], float]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: math.pow,  # floats overflow at once, where integers would compute 9 ** 9 ** 9
}
_EXPECTED = "expected numbers, lists and the operators + - * / **"


def _evaluate_arithmetic(value: Any) -> Any:
    """A float or nested lists of floats, from text such as `[2 ** (1 / 3), (1.4, 0.7)]` or from a list of such."""
    source = " ".join(_as_text(value).split())
    if len(source) > MAX_EXPRESSION_LENGTH:
        raise ValueError(f"longer than the limit of {MAX_EXPRESSION_LENGTH} characters")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error")  # the parser would print its doubts about `1if`
            tree = ast.parse(source, mode="eval")
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise ValueError(_EXPECTED) from None
    try:
        return _evaluate_node(tree.body, 0)
    except OverflowError:
        raise ValueError("the arithmetic gives a number that is too large") from None
    except ZeroDivisionError:
        raise ValueError("the arithmetic divides by zero") from None


def _as_text(value: Any) -> str:
    """YAML cuts an unquoted `[(1, 1), (1.4, 0.7)]` at every comma. Joined again, it is what was typed."""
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
    if isinstance(node, ast.BinOp) and type(node.op) in _BINARY:
        left, right = _evaluate_number(node.left, depth), _evaluate_number(node.right, depth)
        try:
            return _BINARY[type(node.op)](left, right)
        except ValueError:
            raise ValueError(f"{left:g} ** {right:g} is not a real number") from None
    raise ValueError(_EXPECTED)


def _evaluate_number(node: ast.expr, depth: int) -> float:
    result = _evaluate_node(node, depth + 1)
    if not isinstance(result, float):
        raise ValueError(_EXPECTED)
    return result
