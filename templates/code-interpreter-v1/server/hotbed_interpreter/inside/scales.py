"""What the positions along an axis stand for: numbers, dates or categories."""

import datetime
import math
import sys

from matplotlib.axis import Axis
from matplotlib.category import StrCategoryConverter
from matplotlib.dates import num2date
from matplotlib.ticker import FixedLocator


class Scale:
    def __init__(self, axis: Axis) -> None:
        self._axis = axis
        places = [float(place) for place in axis.get_majorticklocs()]
        labels = axis.get_major_formatter().format_ticks(places)
        low, high = sorted(axis.get_view_interval())
        self._ticks = {place: str(label) for place, label in zip(places, labels, strict=True) if low <= place <= high}
        converter = axis.get_converter()
        # pandas has converters of its own, and for a regular time series it counts in periods.
        converter_name = type(converter).__name__
        self._period = getattr(axis, "freq", None) if converter_name == "PeriodConverter" else None
        if isinstance(converter, StrCategoryConverter):
            self.kind = "categorical"
        elif self._period is not None or "Date" in converter_name:
            self.kind = "datetime"
        else:
            self.kind = axis.get_scale()

    def describe(self, name: str) -> dict[str, object]:
        return {
            f"{name}_scale": self.kind,
            f"{name}_ticks": [self.value(place) for place in self._ticks],
            f"{name}_tick_labels": list(self._ticks.values()),
        }

    def value(self, place: float) -> str | float | None:
        if not math.isfinite(place):
            return None
        if self.kind == "categorical":
            return self._axis.get_major_formatter()(place)
        if self._period is not None:
            return str(sys.modules["pandas"].Period(ordinal=round(place), freq=self._period).start_time.isoformat())
        if self.kind == "datetime":
            return str(num2date(place, datetime.UTC).replace(tzinfo=None).isoformat())
        return place

    def name(self, place: float) -> str:
        """The label of what stands at a place. The bars of a group stand around their tick."""
        if self._ticks and (self.kind == "categorical" or isinstance(self._axis.get_major_locator(), FixedLocator)):
            nearest = min(self._ticks, key=lambda tick: abs(tick - place))
            if abs(nearest - place) <= 0.5:
                return self._ticks[nearest]
        value = self.value(float(place))
        return f"{value:.12g}" if isinstance(value, float) else str(value)
