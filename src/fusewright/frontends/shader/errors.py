"""Errors that point into a shader's text."""

from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any

from fusewright.core.errors import KernelError


class ShaderError(KernelError):
    """`line` and `column` count from 1."""

    def __init__(self, problem: str, line: int = 1, column: int = 1) -> None:
        super().__init__(problem, line, column)
        self.problem, self.line, self.column = problem, line, column

    def __str__(self) -> str:
        return f"line {self.line}, column {self.column}: {self.problem}"


def error_at(place: Any, problem: str) -> ShaderError:
    """`place` is a token or a tree."""
    position = getattr(place, "meta", place)
    return ShaderError(problem, getattr(position, "line", 1), getattr(position, "column", 1))


def unknown(kind: str, name: str, known: Iterable[str]) -> str:
    nearest = get_close_matches(name[:100], sorted(known), 1, 0.0)
    return f"unknown {kind} '{name}'" + (f"; the nearest is '{nearest[0]}'" if nearest else "")
