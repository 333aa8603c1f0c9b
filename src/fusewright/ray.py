"""A predictor for Ray Data's `map_batches`: one model, on one device, in each actor."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from fusewright.core.dtypes import HostArray
from fusewright.core.errors import InputError
from fusewright.loading import ModelSource, load
from fusewright.model import Model


class Predictor:
    """Adds the model's outputs to each row, as columns.

    `model` is anything that `fw.load` takes, with its `options`, or a `Model`. A row holds one
    item, as for `model.map`. `inputs` maps the model's input names to columns, where they differ;
    those columns are dropped unless `keep_inputs`. Rows are independent: state is reset for each.
    """

    def __init__(
        self,
        model: ModelSource | Model,
        *,
        inputs: Mapping[str, str] | None = None,
        keep_inputs: bool = False,
        **options: Any,
    ) -> None:
        self.model = model if isinstance(model, Model) else load(model, **options)
        self.columns = [(inputs or {}).get(spec.name, spec.name) for spec in self.model.inputs]
        self.keep_inputs = keep_inputs

    def __call__(self, batch: Mapping[str, HostArray]) -> dict[str, HostArray]:
        if absent := [column for column in self.columns if column not in batch]:
            raise InputError(f"the batch has columns {list(batch)}, not {absent}: pass inputs=")
        kept = {n: c for n, c in batch.items() if self.keep_inputs or n not in self.columns}
        if taken := [spec.name for spec in self.model.outputs if spec.name in kept]:
            raise InputError(f"the model's outputs would replace the columns {taken}: rename them")
        items = list(zip(*(batch[column] for column in self.columns), strict=True))
        rows = []
        for row in self.model.map(items):
            rows.append(row)
            self.model.reset()
        return kept | {
            spec.name: _column([row[spec.name] for row in rows]) for spec in self.model.outputs
        }


def _column(values: list[HostArray]) -> HostArray:
    """Without each value's batch axis of 1. Values of different shapes make an object column."""
    if all(value.ndim > 1 and len(value) == 1 for value in values):
        values = [value[0, ...] for value in values]
    if len({value.shape for value in values}) == 1:
        return np.stack(values)
    return np.fromiter(values, object, len(values))
