"""Activations typed as formulas of x. The text is parsed and walked, never evaluated as Python."""

import ast
import difflib
import math
import operator
import warnings
from collections.abc import Callable
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

from actlab.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor

MAX_LENGTH = 200  # characters
MAX_NESTING = 20  # levels of operators and calls
MAX_NUMBER = 1e6  # the largest that can be written in a formula
VOCABULARY_HINT = "use only x, numbers, + - * / ** and functions"

# For each function in a formula, its path within `torch` and how many arguments it takes.
FUNCTIONS = {
    "abs": ("abs", 1),
    "atan": ("atan", 1),
    "cos": ("cos", 1),
    "erf": ("erf", 1),
    "exp": ("exp", 1),
    "log": ("log", 1),
    "relu": ("relu", 1),
    "sigmoid": ("sigmoid", 1),
    "sin": ("sin", 1),
    "sqrt": ("sqrt", 1),
    "tanh": ("tanh", 1),
    "softplus": ("nn.functional.softplus", 1),
    "max": ("maximum", 2),
    "min": ("minimum", 2),
}
CONSTANTS = {"pi": math.pi, "e": math.e}
# For each operator, a template for its source and the function that applies it.
OPERATORS: dict[type, tuple[str, Callable[..., Any]]] = {
    ast.Add: ("({} + {})", operator.add),
    ast.Sub: ("({} - {})", operator.sub),
    ast.Mult: ("({} * {})", operator.mul),
    ast.Div: ("({} / {})", operator.truediv),
    ast.Pow: ("({} ** {})", operator.pow),
    ast.USub: ("(-{})", operator.neg),
    ast.UAdd: ("{}", operator.pos),
}


class _CompiledTerm(NamedTuple):
    """One part of a formula, both as PyTorch source and as a function of x."""

    source: str
    evaluate: Callable[["Tensor"], "Tensor"]


class Formula:
    """A checked formula, which can be called on a tensor.

    `text` is the formula after tidying, and `source` is the same thing as a line of PyTorch.
    `exponential` says whether it calls exp or has x in an exponent, and so may overflow.
    """

    def __init__(self, text: str) -> None:
        self.text = " ".join(text.replace("^", "**").replace("−", "-").split())
        if len(self.text) > MAX_LENGTH:
            raise InputError(
                f"a formula may have {MAX_LENGTH} characters; this has {len(self.text)}"
            )
        if "#" in self.text:  # Python's parser would silently drop the rest.
            raise self._error_at(self.text.index("#"), VOCABULARY_HINT)
        tree = self._parse()
        self.source, self._evaluate = self._compile(tree, depth=1)
        if not _mentions_x(tree):
            raise InputError(f"the formula {self.text!r} does not use x")
        self.exponential = any(map(_is_exponential, ast.walk(tree)))

    def __call__(self, x: "Tensor") -> "Tensor":
        return self._evaluate(x)

    def __reduce__(self) -> tuple[type, tuple[str]]:
        """Pickle only the text, since the compiled closures cannot be pickled."""
        return Formula, (self.text,)

    def _parse(self) -> ast.expr:
        try:
            with warnings.catch_warnings(action="ignore"):
                return ast.parse(self.text, mode="eval").body
        except (SyntaxError, ValueError) as error:
            position = (getattr(error, "offset", None) or len(self.text)) - 1
            reason = "cannot read this; check the brackets, and write 2x as 2 * x"
            raise self._error_at(position, reason) from None

    def _compile(self, node: ast.expr, depth: int) -> _CompiledTerm:
        """Compile one node and all below it. Whatever is not listed here is refused."""
        if depth > MAX_NESTING:
            raise self._error_at(node.col_offset, f"a formula may nest {MAX_NESTING} levels deep")
        match node:
            case ast.Name("x"):
                return _CompiledTerm("x", lambda x: x)
            case ast.Name(name) if name in CONSTANTS:
                return _constant(CONSTANTS[name])
            case ast.Constant(int() | float() as value) if not isinstance(value, bool):
                if value > MAX_NUMBER:
                    raise self._error_at(node.col_offset, f"numbers may be at most {MAX_NUMBER:g}")
                return _constant(float(value))
            case ast.BinOp(left, op, right) if type(op) in OPERATORS:
                template, function = OPERATORS[type(op)]
                return self._apply(template, function, [left, right], depth)
            case ast.UnaryOp(op, operand) if type(op) in OPERATORS:
                template, function = OPERATORS[type(op)]
                return self._apply(template, function, [operand], depth)
            case ast.Call(ast.Name(name), arguments, keywords=[]) if name in FUNCTIONS:
                path, count = FUNCTIONS[name]
                if len(arguments) != count:
                    raise self._error_at(node.col_offset, f"{name} takes {count} argument(s)")
                placeholders = ", ".join(["{}"] * count)
                template = f"torch.{path}({placeholders})"
                return self._apply(template, _torch_function(path), arguments, depth)
        raise self._error_at(node.col_offset, _explain_refusal(node))

    def _apply(
        self, template: str, function: Callable[..., Any], operands: list[ast.expr], depth: int
    ) -> _CompiledTerm:
        """Compile the operands, and make the term that applies a function to them."""
        terms = [self._compile(operand, depth + 1) for operand in operands]
        source = template.format(*(term.source for term in terms))
        return _CompiledTerm(source, lambda x: function(*(term.evaluate(x) for term in terms)))

    def _error_at(self, position: int, reason: str) -> InputError:
        return InputError(f"{reason} (at character {max(position, 0) + 1} of {self.text!r})")


@lru_cache(maxsize=256)
def parse(text: str) -> Formula:
    """Check a formula, or raise an `InputError` that points at the fault."""
    return Formula(text)


def _explain_refusal(node: ast.expr) -> str:
    match node:
        case ast.Name(name) if name in FUNCTIONS:
            return f"{name} needs brackets, as in {name}(x)"
        case ast.Call(ast.Name(name)) if name in ("x", *CONSTANTS):
            return f"{name} is not a function; write {name} * (...)"
        case ast.Name(name) | ast.Call(ast.Name(name), keywords=[]):
            close = difflib.get_close_matches(name.lower(), [*FUNCTIONS, "x"], n=1)
            hint = f"did you mean {close[0]}?" if close else f"use x, {', '.join(FUNCTIONS)}"
            return f"cannot use {name!r} here; {hint}"
    return VOCABULARY_HINT


def _mentions_x(tree: ast.AST) -> bool:
    return any(isinstance(node, ast.Name) and node.id == "x" for node in ast.walk(tree))


def _is_exponential(node: ast.AST) -> bool:
    match node:
        case ast.Call(ast.Name("exp")):
            return True
        case ast.BinOp(op=ast.Pow(), right=exponent):
            return _mentions_x(exponent)
    return False


def _constant(value: float) -> _CompiledTerm:
    """Make a number a tensor like x, since torch's functions do not take plain numbers."""
    return _CompiledTerm(f"x.new_full((), {value!r})", lambda x: x.new_full((), value))


def _torch_function(path: str) -> Callable[..., "Tensor"]:
    def call(*arguments: "Tensor") -> "Tensor":
        import torch  # Only checking a formula should not cost this import.

        return operator.attrgetter(path)(torch)(*arguments)

    return call
