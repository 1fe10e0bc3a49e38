"""Python imports this before the script, because `actlab watch` puts its folder on PYTHONPATH.

So the script is run by Python itself: its `__main__`, arguments, tracebacks and exit are Python's.
"""

import importlib
import sys

from actlab.launch.inside_script import install

install()

# Make way for any `sitecustomize` of the user's. If there is none, Python ignores the error.
del sys.modules[__name__]
importlib.import_module("sitecustomize")
