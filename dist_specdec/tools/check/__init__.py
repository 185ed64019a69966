"""`dist-specdec check`: whether a drafter is wired to its target as it was trained.

A wiring is how the drafter is connected, such as which of the target's layers it reads, and a
rewiring is a plausible other way. `probing.py` runs the engine, and `diagnosis.py` judges the runs.
"""
