"""Mends Triton's interpreter, so that it can run the very source that a GPU compiles.

It holds bf16 as integers, truncates when converting to it, and multiplies those integers in a dot.
Its fp32 dot also rounds differently with the tile's shape, which a tensor core does not.
"""

from dataclasses import replace
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle, interpreter_builder


def _values(x: Any) -> np.ndarray:
    """An interpreter tensor's values, with bf16 widened to fp32."""
    is_bf16 = x.dtype.scalar == tl.bfloat16
    return (x.data.astype(np.uint32) << 16).view(np.float32) if is_bf16 else x.data


def _dot(a: Any, b: Any, total: Any, *precision: Any) -> Any:
    """A matrix product that, like a tensor core, rounds once for every 16 inputs."""
    left = _values(a).astype(np.float64)
    right = _values(b).astype(np.float64)
    sums = total.data
    for k in range(0, len(right), 16):
        sums = (sums + left[:, k : k + 16] @ right[k : k + 16]).astype(np.float32)
    return TensorHandle(sums, tl.float32)


def _describe_each_type_once() -> None:
    """Remember what follows from a type, which the interpreter works out for every operation."""
    block_type: Any = tl.block_type
    tensor: Any = tl.tensor
    init_block, init_tensor = block_type.__init__, tensor.__init__
    blocks: dict[tuple[Any, ...], dict[str, Any]] = {}
    tensors: dict[str, dict[str, Any]] = {}

    def init_block_once(self: Any, element_ty: Any, shape: Any) -> None:
        key = element_ty.name, type(shape), *[getattr(size, "value", size) for size in shape]
        if key not in blocks:
            init_block(self, element_ty, shape)
            blocks[key] = dict(vars(self))
        vars(self).update(blocks[key])

    def init_tensor_once(self: Any, handle: Any, type: Any) -> None:
        if type.name not in tensors:
            init_tensor(self, None, type)
            tensors[type.name] = dict(vars(self))
        vars(self).update(tensors[type.name], handle=handle)

    numpy_type = cache(interpreter._get_np_dtype)
    pointer = np.dtype(np.uint64)
    block_type.__init__, tensor.__init__ = init_block_once, init_tensor_once
    interpreter._get_np_dtype = lambda of: pointer if of.scalar.is_ptr() else numpy_type(of.scalar)


@cache
def mend() -> None:
    """Patch the interpreter's casts and dot, and spare it needless work, once in a process."""
    builder: Any = interpreter_builder
    plain_cast = builder.cast_impl
    patch_language = interpreter._patch_lang

    @cache
    def patch_once(function: Any) -> Any:
        """Patch the language for a kernel once, where the interpreter would at every call.

        Only a process that also compiles needs it undone.
        """
        patch_language(function)
        return SimpleNamespace(restore=lambda: None)

    def cast(x: Any, to: Any) -> Any:
        if to.scalar == tl.bfloat16:
            rounded = torch.tensor(_values(x)).bfloat16()
            return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)
        if x.dtype.scalar == tl.bfloat16:
            x = TensorHandle(_values(x), tl.float32)
        return plain_cast(x, to)

    builder.cast_impl = cast
    builder.create_dot = _dot
    interpreter._patch_lang = patch_once
    _describe_each_type_once()
    # It would compute an overflow check for each integer operation, and then drop it.
    builder.options = replace(builder.options, sanitize_overflow=False)
