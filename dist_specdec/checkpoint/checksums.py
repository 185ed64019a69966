"""Checksums of the bytes that a rank has read from weight files.

A file's stamp has only samples, and its modification time says nothing on another host. These cover
every byte that went into a rank's shard, so a rank that returns can prove that it has the same.
"""

import hashlib
from collections.abc import Container
from dataclasses import dataclass, field

from dist_specdec.config.plan import Checkpoint
from dist_specdec.config.tensors import StoredTensor

_DIGITS = 12

# For each tensor, and each slice of it that was asked for, the CRC-32 of all that was read to make
# it: codes, scales and an adapter's matrices too.
Reads = dict[StoredTensor, dict[tuple[range, ...], int]]


@dataclass
class Checksums:
    """What one rank has read for the weights that it holds. `Weights` fills it in."""

    target: Reads = field(default_factory=dict)
    draft: Reads = field(default_factory=dict)

    def keep_only(self, used: Container[StoredTensor]) -> None:
        """Forget the tensors that the rank has let go of."""
        for reads in (self.target, self.draft):
            for tensor in [tensor for tensor in reads if tensor not in used]:
                del reads[tensor]

    def of_target(self, target: Checkpoint) -> str:
        """A digest of the rank's shard, which is the same from any copy of the same files."""
        found = []
        for name, tensor in sorted(target.tensors.items()):
            # An update may make a target of the drafter's checkpoint, which is not read again.
            slices = self.target.get(tensor) or self.draft.get(tensor, {})
            found.append((name, sorted(slices.values())))
        return short_digest(found)

    def of_replicated(self, drafts: list[Checkpoint]) -> str:
        """A digest of the drafters' tensors that each of their ranks holds whole."""
        return short_digest(
            [
                (name, self.draft.get(tensor, {}).get(()))
                for draft in drafts
                for name, tensor in sorted(draft.tensors.items())
                if draft.manifest[name].split is None and tensor not in self.target
            ]
        )


def short_digest(facts: object) -> str:
    """A few hex digits that stand for plain data, and are the same in any process."""
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:_DIGITS]
