"""`python3 FOLDER serve` runs the server, which starts its kernels as `python3 FOLDER kernel`.

Run this way, the package needs no installing, and no module in a context's folder can stand in for one of its own.
"""

import sys

if sys.argv[1:2] == ["kernel"]:
    from hotbed_interpreter.inside.kernel import main
elif sys.argv[1:2] == ["serve"]:
    from hotbed_interpreter.server import main
else:
    sys.exit(f"usage: python3 {sys.argv[0]} serve [--help]")

main(sys.argv[2:])
