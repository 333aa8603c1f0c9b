"""Running the `fusewright` command in this process."""

import io
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass

import pytest

from fusewright.cli import main


@dataclass
class Outcome:
    out: str
    err: str


def fusewright(*words, status=0):
    out, err = io.StringIO(), io.StringIO()
    with redirect_stdout(out), redirect_stderr(err), pytest.raises(SystemExit) as ended:
        main(list(map(str, words)))
    assert ended.value.code == status, out.getvalue() + err.getvalue()
    return Outcome(out.getvalue(), err.getvalue())
