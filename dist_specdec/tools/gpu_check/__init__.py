"""`dist-specdec gpu-check`: testing and timing the kernels and the engine on a GPU."""
