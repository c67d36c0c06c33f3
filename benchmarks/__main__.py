"""Each command imports only what it needs, since `fit` runs without torch."""

import importlib
import sys

if sys.argv[1:2] in (["measure"], ["fit"]):
    importlib.import_module(f"benchmarks.costs.{sys.argv[1]}").main(sys.argv[2:])
else:
    importlib.import_module("benchmarks.parts").main(sys.argv[1:])
