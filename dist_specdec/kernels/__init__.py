"""The arithmetic of a forward pass: one interface, and three backends behind it.

Start with `interface.py`. `selection.py` picks a backend for each rank:

- `torch_backend.py`: the reference, and the fallback on any device.
- `native/`: C for x86-64 CPUs, where a pass can be recorded and replayed.
- `triton/`: GPU kernels, which a CUDA graph can capture.

`batch.py`, `quantized.py` and `transfer.py` hold what the backends share.
"""
