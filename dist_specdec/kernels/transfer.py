"""Copying values between the host and the device."""

from typing import Any

import numpy as np
import torch
from torch import Tensor


def upload(values: Any, device: torch.device, dtype: type[np.generic] = np.int32) -> Tensor:
    """Copy host values to the device, without blocking on the GPU's queued work."""
    host = torch.from_numpy(np.array(values, dtype))
    if device.type == "cpu":
        return host
    if device.type == "cuda":
        host = host.pin_memory()
    return host.to(device, non_blocking=True)


def download(values: Tensor) -> np.ndarray:
    """Copy values to the host, which waits for the device. On a CPU they are not copied."""
    return values.cpu().numpy()
