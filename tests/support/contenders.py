"""Stand-ins for the engines that the benchmarks time. Their processes import them from here."""

import os
import time

import numpy as np

from benchmarks.harness import Contender


def steady(seconds, answer=1.0):
    return Contender({"host": lambda: seconds}, [np.full(4, answer)])


def broken(how):
    if how == "hangs":
        time.sleep(600)
    if how == "dies":
        os._exit(1)
    raise RuntimeError("no such device")
