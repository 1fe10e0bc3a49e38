"""`actlab watch`: runs a script with plain `python`, and watches what it trains.

`command` starts the interpreter. `startup/sitecustomize.py` is the first code to run in it, and
installs `inside_script`. With `--fix`, `handover` takes the runs to the waiting command afterwards.
"""
