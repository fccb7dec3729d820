"""Runs Python in a Jupyter kernel, and saves the plot that it draws.

Needs `pip install e2b-code-interpreter`, the variables that `hotbed env` prints, and the template:
`hotbed template install code-interpreter-v1`.
"""

import base64
import sys
from pathlib import Path

from e2b_code_interpreter import Sandbox

with Sandbox.create() as sandbox:
    sandbox.run_code("import pandas as pd; sales = pd.Series({'north': 150, 'south': 175, 'west': 300})")
    print(sandbox.run_code("int(sales.sum())").text)

    for result in sandbox.run_code("sales.plot.bar(title='Sales');").results:
        if result.png and result.chart:
            Path(sys.argv[1] if sys.argv[1:] else "sales.png").write_bytes(base64.b64decode(result.png))
            print(result.chart.title, [(bar.label, bar.value) for bar in result.chart.elements])
