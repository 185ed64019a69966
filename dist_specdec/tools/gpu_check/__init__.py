"""`dist-specdec gpu-check`: testing and timing the kernels and the engine on a machine's GPUs.

`parts.py` lists the parts, each a series of checks. `run.py` runs them one after another, each in
processes of its own (`isolation.py`), and keeps a report (`report.py`). The models have random
weights, so nothing is downloaded.
"""
