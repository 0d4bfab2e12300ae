"""Lists of arithmetic, as YAED's project files write their anchors. Parsed, never run."""

import ast
import math
import operator
import warnings
from collections.abc import Callable
from typing import Any

MAX_CHARACTERS = 2000
MAX_DEPTH = 32

_BINARY: dict[type, Callable[[float, float], float]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: math.pow,  # floats overflow at once, where integers would compute 9 ** 9 ** 9
}
_EXPECTED = "expected numbers, lists and the operators + - * / **"


def evaluate(value: Any) -> Any:
    """A float or nested lists of floats, from text such as `[2 ** (1 / 3), (1.4, 0.7)]` or from a list of such."""
    source = " ".join(_as_text(value).split())
    if len(source) > MAX_CHARACTERS:
        raise ValueError(f"longer than the limit of {MAX_CHARACTERS} characters")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error")  # the parser would print its doubts about `1if`
            tree = ast.parse(source, mode="eval")
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise ValueError(_EXPECTED) from None
    try:
        return _value(tree.body, 0)
    except OverflowError:
        raise ValueError("the arithmetic gives a number that is too large") from None
    except ZeroDivisionError:
        raise ValueError("the arithmetic divides by zero") from None


def _as_text(value: Any) -> str:
    """YAML cuts an unquoted `[(1, 1), (1.4, 0.7)]` at every comma. Joined again, it is what was typed."""
    return f"[{', '.join(map(_as_text, value))}]" if isinstance(value, list | tuple) else str(value)


def _value(node: ast.expr, depth: int) -> Any:
    if depth > MAX_DEPTH:
        raise ValueError(f"nested deeper than the limit of {MAX_DEPTH}")
    if isinstance(node, ast.List | ast.Tuple):
        return [_value(item, depth + 1) for item in node.elts]
    if isinstance(node, ast.Constant) and isinstance(node.value, int | float) and not isinstance(node.value, bool):
        return float(node.value)
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.UAdd | ast.USub):
        return _number(node.operand, depth) * (-1 if isinstance(node.op, ast.USub) else 1)
    if isinstance(node, ast.BinOp) and type(node.op) in _BINARY:
        left, right = _number(node.left, depth), _number(node.right, depth)
        try:
            return _BINARY[type(node.op)](left, right)
        except ValueError:
            raise ValueError(f"{left:g} ** {right:g} is not a real number") from None
    raise ValueError(_EXPECTED)


def _number(node: ast.expr, depth: int) -> float:
    result = _value(node, depth + 1)
    if not isinstance(result, float):
        raise ValueError(_EXPECTED)
    return result
