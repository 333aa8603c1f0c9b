"""NumPy-like operations for functions that `fw.fuse` traces. Convolutions are channels-last."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from fusewright.graph import ops as _ops
from fusewright.graph.ops import *  # noqa: F403
from fusewright.graph.tensor import Tensor, originating_from

_INTERNAL = {"build", "checked_indices", "normalize_axes", "normalize_axis"}
_ALIASES = {"abs": "absolute", "cast": "astype", "concat": "concatenate", "round": "rint"}

__all__ = ["Tensor", *(name for name in _ops.__all__ if name not in _INTERNAL), *_ALIASES]


def _labelled(name: str, operation: Callable[..., Any]) -> Callable[..., Any]:
    """So that plans list the operation under the name that the user wrote."""

    @wraps(operation)
    def labelled(*operands: Any, **options: Any) -> Any:
        with originating_from(name):
            return operation(*operands, **options)

    return labelled


globals().update(
    (name, _labelled(name, getattr(_ops, _ALIASES.get(name, name)))) for name in __all__[1:]
)
