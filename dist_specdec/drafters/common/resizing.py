"""Telling a fine-tune, whose vocabulary may have been resized, from another target altogether.

Fine-tuning adds tokens at the end of a vocabulary, and pads or trims it there. All earlier ids keep
their meaning, so the base model's drafters still fit. A drafter embeds an id that it lacks as
zeros, and proposes only ids that the target has.
"""

from dist_specdec.config.shapes import ModelShape
from dist_specdec.errors import CheckpointError

# How far a resized vocabulary may be from its base's. Padding and a fine-tune's tokens come to some
# hundreds, while the vocabularies of two families are mostly more than a tenth apart.
_RESIZED_SHARE = 0.1
_RESIZED_TOKENS = 512  # whatever the share, as padding needs in a small vocabulary


def may_be_resized(base_vocab: int, vocab: int) -> bool:
    """Whether `vocab` is near enough to `base_vocab` to be that of a fine-tune."""
    return abs(vocab - base_vocab) <= _leeway(base_vocab)


def check_sizes(target: ModelShape, hidden: int, vocab: int, refusal: str) -> None:
    """Refuse a target that cannot be a fine-tune of a model with this width and vocabulary.

    `refusal` is how the message begins.
    """
    if hidden != target.hidden or not may_be_resized(vocab, target.vocab):
        raise CheckpointError(
            f"{refusal}: it expects hidden size {hidden} and vocabulary {vocab} (give or take "
            f"{_leeway(vocab)}), and this target has {target.hidden} and {target.vocab}"
        )


def _leeway(base_vocab: int) -> int:
    return max(_RESIZED_TOKENS, int(_RESIZED_SHARE * base_vocab))
