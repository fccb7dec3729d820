"""Reads the data back out of a matplotlib figure, in the shape of the SDKs' chart classes."""

import re
from collections.abc import Iterator
from itertools import pairwise, takewhile
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PathCollection
from matplotlib.container import BarContainer
from matplotlib.lines import Line2D
from matplotlib.patches import Wedge

from .formats import MAX_VALUES, Unfit, finite
from .scales import Scale

type Chart = dict[str, Any]

_UNIT = re.compile(r"(?:\(([^()]+)\)|\[([^][]+)\])\s*$")


def describe(figure: Any) -> Chart:
    plots: list[Axes] = [axes for axes in figure.axes if axes.get_visible() and axes.get_label() != "<colorbar>"]
    if sum(len(points) for axes in plots for _, points in _series(axes)) > MAX_VALUES:
        raise Unfit
    charts, title = [_chart(axes) for axes in plots], figure.get_suptitle() or None
    if len(charts) == 1:
        return {**charts[0], "title": charts[0]["title"] or title}
    return {"type": "superchart" if charts else "unknown", "title": title, "elements": charts}


def _chart(axes: Axes) -> Chart:
    found = None
    if axes.name == "rectilinear":
        found = _pie(axes) or _bars(axes) or _boxes(axes) or _points(axes)
    title = axes.get_title() or axes.get_title("left") or axes.get_title("right") or None
    return {"type": "unknown", "elements": [], "title": title, **(found or {})}


def _labels(axes: Axes, is_upright: bool = True) -> Chart:
    """The SDKs' charts have no orientation, so x is always the axis that the bars or boxes stand on."""
    texts = [axes.get_xlabel(), axes.get_ylabel()]
    labels: Chart = {}
    for name, text in zip("xy", texts if is_upright else texts[::-1], strict=True):
        unit = _UNIT.search(text)
        labels |= {f"{name}_label": text or None, f"{name}_unit": unit and (unit[1] or unit[2])}
    return labels


def _name(label: object, otherwise: str) -> str:
    # matplotlib's own labels start with an underscore.
    return otherwise if not label or str(label).startswith("_") else str(label)


def _pie(axes: Axes) -> Chart | None:
    elements = [
        {
            "label": _name(wedge.get_label(), ""),
            "angle": round(float(wedge.theta2 - wedge.theta1), 4),
            "radius": wedge.r,
        }
        for wedge in axes.patches
        if isinstance(wedge, Wedge)
    ]
    return {"type": "pie", "elements": elements} if elements else None


def _bars(axes: Axes) -> Chart | None:
    groups = [group for group in axes.containers if isinstance(group, BarContainer) and group.patches]
    if not groups:
        return None
    is_upright = groups[0].orientation != "horizontal"
    scale, elements = Scale(axes.xaxis if is_upright else axes.yaxis), []
    for number, group in enumerate(groups):
        # A histogram labels its first bar and not the group.
        name = _name(group.get_label(), _name(group.patches[0].get_label(), f"Group {number}"))
        for bar in group.patches:
            position = bar.get_center()[0 if is_upright else 1]
            value = bar.get_height() if is_upright else bar.get_width()
            elements.append({"label": scale.name(position), "group": name, "value": finite(value)})
    return {"type": "bar", **_labels(axes, is_upright), "elements": elements}


def _boxes(axes: Axes) -> Chart | None:
    for is_upright in (True, False):
        if elements := list(_find_boxes(axes, is_upright)):
            return {"type": "box_and_whisker", **_labels(axes, is_upright), "elements": elements}
    return None


def _find_boxes(axes: Axes, is_upright: bool) -> Iterator[Chart]:
    """A box plot leaves only lines behind: for each box two whiskers, the caps, the median, and markers."""
    lines = [(np.asarray(line.get_xydata())[:, :: 1 if is_upright else -1], _is_joined(line)) for line in _lines(axes)]
    for index, ((lower, _), (upper, _)) in enumerate(pairwise(lines)):
        if len(lower) != 2 or len(upper) != 2 or len({*lower[:, 0], *upper[:, 0]}) != 1:
            continue
        position, (first, least), (third, most) = lower[0, 0], lower[:, 1], upper[:, 1]
        parts = []
        for points, is_joined in lines[index + 2 : index + 7]:
            if len(points) and not np.isclose(points[:, 0].mean(), position):
                break
            parts.append((points, is_joined))
        levels = [points[0, 1] for points, _ in takewhile(lambda part: part[1] and _is_level(part[0]), parts)]
        if not levels:
            continue
        median = levels[2 if len(levels) > 2 else 0]
        if not least <= first <= median <= third <= most:
            continue
        # The mean can be marked too, before the outliers.
        marks = [points for points, is_joined in parts if not is_joined][-1:]
        yield {
            "label": Scale(axes.xaxis if is_upright else axes.yaxis).name(position),
            "min": finite(least),
            "first_quartile": finite(first),
            "median": finite(median),
            "third_quartile": finite(third),
            "max": finite(most),
            "outliers": [finite(value) for points in marks for value in points[:, 1] if not least <= value <= most],
        }


def _is_level(points: Any) -> bool:
    return len(points) == 2 and bool(points[0, 1] == points[1, 1] and points[0, 0] != points[1, 0])


def _is_joined(line: Line2D) -> bool:
    return line.get_linestyle() != "None"


def _lines(axes: Axes) -> list[Line2D]:
    # Not rules such as axhline's, whose ends are no data.
    return [line for line in axes.lines if line.get_transform() == axes.transData]


def _series(axes: Axes) -> list[tuple[Line2D | PathCollection, Any]]:
    series: list[tuple[Line2D | PathCollection, Any]] = [(line, line.get_xydata()) for line in _lines(axes)]
    series += [
        (dots, np.ma.filled(dots.get_offsets(), np.nan))
        for dots in axes.collections
        if isinstance(dots, PathCollection)
    ]
    return [(artist, points) for artist, points in series if len(points)]


def _points(axes: Axes) -> Chart | None:
    if not (series := _series(axes)):
        return None
    # Dots with a line through them are a scatter chart, which joins nothing that the figure does not.
    is_line = all(isinstance(artist, Line2D) and _is_joined(artist) for artist, _ in series)
    x, y = Scale(axes.xaxis), Scale(axes.yaxis)
    elements = [
        {
            "label": _name(artist.get_label(), f"{'Line' if is_line else 'Group'} {number}"),
            "points": [[x.value(across), y.value(up)] for across, up in points.tolist()],
        }
        for number, (artist, points) in enumerate(series)
    ]
    kind = "line" if is_line else "scatter"
    return {"type": kind, **_labels(axes), **x.describe("x"), **y.describe("y"), "elements": elements}
