"""Does once, before the snapshot, what is slow the first time: imports, the font list, a table, a plot, a traceback."""

import sys

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd  # type: ignore[import-untyped]
from IPython.core.interactiveshell import InteractiveShell
from IPython.display import display


def warm_up() -> None:
    frame = pd.DataFrame({"x": np.random.rand(3)})
    display(frame)
    frame.plot(title="x")
    plt.show()
    try:
        raise ValueError
    except ValueError:
        InteractiveShell.instance().InteractiveTB.structured_traceback(*sys.exc_info())
