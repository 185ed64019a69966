"""`dist-specdec gpu-check`: testing and timing the kernels and the engine on a GPU.

`run.py` runs the checks of `kernels/`, `degrees.py`, `engines.py` and `pair.py`, and then
`timing.py`. The models have random weights, so nothing is downloaded.
"""
