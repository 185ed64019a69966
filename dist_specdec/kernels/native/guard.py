"""The check that a pass being recorded computes with native kernels and nothing else.

While a pass is recorded, its native calls are stored and not run. A torch operation among them
would run once, on buffers that nothing has filled, and never again: wrong logits, and no error.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
# Operations that torch declares to be views, but that pass values to or from the host, each with
# the call that it comes from. `tolist` and `numpy` show only by resolving the conjugate bit.
_FALSE_VIEWS = {
    "aten.resolve_conj.default": "`tolist` or `numpy`",
    "aten.lift_fresh.default": "`tensor` or `from_numpy`",
    "aten.narrow.Tensor": "`narrow` from a tensor's value",
    "aten.tensor_split.tensor_indices_or_sections": "`tensor_split` at a tensor's values",
}


class NotReplayableError(RuntimeError):
    """A recorded pass did something that a replay would skip: a fault in a layer or a drafter.

    Its one argument names the operation.
    """

    def __str__(self) -> str:
        return (
            f"a recorded pass used torch's {self.args[0]}, which its replays would skip. Compute "
            "with the `Kernels` interface instead, or declare the pass not replayable: call "
            "`shard.forbid_replay()` when the layer is built"
        )


@contextmanager
def views_and_allocations_only(allocated: list[Tensor]) -> Iterator[None]:
    """Make any other torch operation of this thread raise `NotReplayableError`.

    Uninitialised allocations are appended to `allocated`, since recorded calls may keep their
    addresses.
    """
    # Only in inference mode does a dispatch mode see `tolist`, and composite operations whole.
    with torch.inference_mode():
        # `with mode:` would also save and restore process-wide flags, on which threads race.
        torch._C._push_on_torch_dispatch_stack(_Guard(allocated))
        try:
            yield
        finally:
            torch._C._pop_torch_dispatch_stack(None)


def unguarded() -> AbstractContextManager[None]:
    """Lift the check, for the recorder's own use of torch."""
    return torch._C._DisableTorchDispatch()


class _Guard(TorchDispatchMode):
    def __init__(self, allocated: list[Tensor]) -> None:
        super().__init__()
        self._allocated = allocated

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """No, because torch would import Dynamo in order to skip it, which takes seconds."""
        return False

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name = func.overloadpacket.__name__
        if disguised := _FALSE_VIEWS.get(str(func)):
            raise NotReplayableError(disguised)
        allocates = name in _ALLOCATIONS
        if not (allocates or func.is_view):
            raise NotReplayableError(f"`{name}`")
        result = func(*args, **(kwargs or {}))
        if allocates:
            self._allocated.append(result)
        elif isinstance(result, Tensor) and not _share_memory(result, args[0]):
            # `contiguous`, `reshape`, `to` and the like give a view only where they can.
            raise NotReplayableError(f"`{name}` to make a copy")
        return result


def _share_memory(a: Tensor, b: Tensor) -> bool:
    return a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()
