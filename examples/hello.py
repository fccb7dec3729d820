"""Runs a command in a new sandbox. Needs `pip install e2b` and the variables that `hotbed env` prints."""

from e2b import Sandbox

with Sandbox.create() as s:
    print(s.commands.run("uname -a && python3 -c 'print(6*7)'").stdout)
