"""gemmlowp's fixed-point exponential, sigmoid and tanh, on the host, for tabulating.

Values are int64 arrays that stand for words of `bits` bits, of which `whole` lie before the point.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusewright.core.dtypes import I64, HostArray
from fusewright.frontends.tflite.fixed_point import round_half_away


@dataclass(frozen=True)
class Words:
    bits: int

    @property
    def one(self) -> int:
        return (1 << (self.bits - 1)) - 1

    def fraction(self, real: float) -> int:
        return round(real * (self.one + 1))

    def times(self, a: Any, b: Any) -> HostArray:
        return np.asarray((a * b + (1 << (self.bits - 2))) >> (self.bits - 1))

    def shifted(self, x: HostArray, count: int) -> HostArray:
        """x * 2 ** count, rounded half away from zero, and saturated."""
        return np.clip(round_half_away(x * 2.0**count), -self.one - 1, self.one).astype(I64)

    def exp_of_negative(self, x: HostArray, whole: int) -> HostArray:
        """A series around -1/8, times a factor for each bit of x from 1/4 up."""
        point = self.bits - 1 - whole
        quarter = 1 << (point - 2)
        rest = (x & (quarter - 1)) - quarter
        near = self.shifted(rest, whole) + self.fraction(1 / 8)
        square = self.times(near, near)
        higher = self.shifted(self.times(square, square), -2) + self.times(square, near)
        series = near + self.shifted(self.times(higher, self.fraction(1 / 3)) + square, -1)
        centre = self.fraction(math.exp(-1 / 8))
        result = self.shifted(centre + self.times(centre, series), 0)
        for power in range(-2, min(whole, 5)):
            lowered = self.times(result, self.fraction(math.exp(-(2.0**power))))
            result = np.where((rest - x) & (1 << (point + power)), lowered, result)
        return np.where(x == 0, self.one, np.where(x < -(32 << point), 0, result))

    def _two_over_one_plus(self, x: HostArray) -> HostArray:
        """By three Newton steps. The result has two whole bits."""
        half = (x + self.one + 1) >> 1
        guess = self.fraction(48 / 17 / 4) + self.times(half, self.fraction(-32 / 17 / 4))
        for _ in range(3):
            error = self.fraction(1 / 4) - self.times(half, guess)
            guess = guess + self.shifted(self.times(guess, error), 2)
        return guess

    def sigmoid(self, x: HostArray, whole: int) -> HostArray:
        upper = self.shifted(self._two_over_one_plus(self.exp_of_negative(-abs(x), whole)), 1)
        return np.where(x == 0, self.fraction(1 / 2), np.where(x > 0, upper, self.one - upper))

    def tanh(self, x: HostArray, whole: int) -> HostArray:
        doubled = self._two_over_one_plus(self.exp_of_negative(-abs(x), whole + 1))
        return np.asarray(np.sign(x) * self.shifted(doubled - self.fraction(1 / 4), 2))
