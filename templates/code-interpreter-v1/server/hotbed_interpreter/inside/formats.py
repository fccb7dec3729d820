"""The forms of a result that Jupyter does not have: `json`, `data` and `chart`."""

import contextlib
import datetime
import math
import numbers
import sys
from typing import Any

from IPython.core.formatters import DisplayFormatter

from .. import wire

MAX_VALUES = 250_000
"""The most cells of a table, points of a chart or items of a list. A larger one lacks that form."""


class Unfit(Exception):
    """The value does not have the form, or is too large for it."""


class Formatter(DisplayFormatter):
    def format(self, obj: object, include: Any = None, exclude: Any = None) -> Any:
        bundle, metadata = super().format(obj, include, exclude)
        if not bundle or include is not None:
            return bundle, metadata
        # These come on top, so a value that defeats them still has its other forms.
        with contextlib.suppress(Exception):
            if isinstance(obj, str):
                bundle["text/plain"] = obj.encode(errors="backslashreplace").decode()
            elif isinstance(obj, dict | list):
                bundle.setdefault("application/json", _Budget().as_json(obj))
            elif _is_a(obj, "pandas", "DataFrame"):
                bundle[wire.DATA_TYPE] = _columns(obj)
            elif _is_a(obj, "matplotlib.figure", "Figure"):
                from .charts import describe

                bundle[wire.CHART_TYPE] = describe(obj)
        return bundle, metadata


def _is_a(value: object, module: str, name: str) -> Any:
    """Tells without importing the module, which a kernel may have no use for."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


class _Budget:
    def __init__(self) -> None:
        self._left = MAX_VALUES

    def as_json(self, value: object) -> object:
        self._left -= 1
        if self._left < 0:
            raise Unfit
        if isinstance(value, dict):
            return {str(_scalar(key)): self.as_json(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.as_json(item) for item in value]
        return _scalar(value)


def _scalar(value: Any) -> object:
    if _is_a(value, "numpy", "bool_"):
        return bool(value)
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real):
        return finite(float(value))
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    raise Unfit


def finite(number: float) -> float | None:
    """JSON has neither NaN nor infinity."""
    return float(number) if math.isfinite(number) else None


def _columns(frame: Any) -> dict[str, list[object]]:
    if frame.size > MAX_VALUES:
        raise Unfit
    budget = _Budget()

    def cell(value: object) -> object:
        try:
            return budget.as_json(value)
        except Unfit:
            return str(value)

    return {
        str(name): [None if missing else cell(value) for value, missing in zip(column, column.isna(), strict=True)]
        for name, column in frame.items()
    }
