"""Who owns which heads, rows and roles."""

from dataclasses import dataclass

from dist_specdec.config.shapes import AttentionShape


def share(total: int, rank: int, size: int) -> range:
    """This rank's part of `total` items; the first ranks take any remainder."""
    each, extra = divmod(total, size)
    start = rank * each + min(rank, extra)
    return range(start, start + each + (rank < extra))


def head_share(shape: AttentionShape, rank: int, size: int) -> tuple[range, range]:
    """A rank's query heads, and the KV heads they read, which other ranks may hold too."""
    queries = share(shape.heads, rank, size)
    group = shape.heads // shape.kv_heads
    return queries, range(queries[0] // group, queries[-1] // group + 1)


@dataclass(frozen=True)
class Placement:
    """The ranks that hold the target, and those that hold the draft."""

    target: range
    draft: range

    @property
    def world(self) -> range:
        return range(max(self.target.stop, self.draft.stop))

    def role(self, rank: int) -> str:
        roles = (("target", self.target), ("draft", self.draft))
        return "+".join(name for name, ranks in roles if rank in ranks)
