"""Making a rank or a driver that returns prove that it computes what its predecessors did.

The first to load an edition of the weights leave their `Identity` in the ledger. Every later start
is held to it before it serves a step: after a restart, under a new driver, or in another replica.
"""

import socket
from collections.abc import Sequence

from dist_specdec.checkpoint.checksums import short_digest
from dist_specdec.config.plan import Checkpoint, Plan
from dist_specdec.driver.ledger import Ledger
from dist_specdec.driver.variant import Variant
from dist_specdec.errors import CheckpointError, ConfigError, EngineError
from dist_specdec.planning.fingerprint import Identity
from dist_specdec.planning.updating import probe_text
from dist_specdec.results import RankInfo
from dist_specdec.text.prompts import PromptEncoder
from dist_specdec.text.tokenizer import tokenize
from dist_specdec.version import __version__

_CHECKSUM = "checksum of the weights"
_TOKENIZER_FILES = "tokenizer's whole definition"


class IdentityCheck:
    """Compares a driver and its ranks with the ledger, and raises an error that names what differs.

    Variants share the target's ranks and the tokenizer, so one identity stands for them all.
    """

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._text: tuple[PromptEncoder, Identity] | None = None  # which takes a while to digest
        self._proven: tuple[Checkpoint, Identity] | None = None  # the last target, and its ranks'

    def check_driver(self, variant: Variant) -> None:
        """Check a new driver of a running engine, before it tokenizes any request."""
        own = self._drivers_facts(variant)
        _compare_driver(own, self._ledger.first_identity(variant.plan.edition, own))

    def check_ranks(self, variant: Variant, ranks: Sequence[RankInfo]) -> None:
        """Check ranks that have loaded. Other weights are a `CheckpointError`."""
        plan = variant.plan
        computing = [rank for rank in ranks if rank.rank in plan.placement.target]
        reported = {
            f"rank {rank.rank}'s {fact}": value
            for rank in computing
            for fact, value in _ranks_facts(rank).items()
        }
        if self._proven and self._proven[0].tensors == plan.target.tensors:
            reported = self._proven[1]  # an edition with only a new drafter keeps the old proof
        own = self._drivers_facts(variant)
        first = self._ledger.first_identity(plan.edition, own | reported)
        _compare_driver(own, first)
        for rank in computing:
            _compare_rank(rank, first, plan)
        self._proven = plan.target, reported

    def _drivers_facts(self, variant: Variant) -> Identity:
        if self._text is None or self._text[0] is not variant.encoder:
            self._text = variant.encoder, _text_facts(variant.encoder)
        facts = {"release": __version__, **self._text[1]}
        if variant.plan.edition.updates:  # an update may bring the same tokenizer, saved anew
            del facts[_TOKENIZER_FILES]
        return facts


def drafters_disagreement(plan: Plan, ranks: Sequence[RankInfo]) -> str | None:
    """Which ranks hold different copies of a drafter's tensor that each has whole, if any do.

    No drafter changes the output, so its files may be saved over. But ranks that would each propose
    other tokens would verify a mixture of them.
    """
    drafting = [rank for rank in ranks if rank.rank in plan.placement.draft]
    for rank in drafting[1:]:
        if rank.draft_checksum != drafting[0].draft_checksum:
            return f"{_name(rank)} has read other weights for the drafter than {_name(drafting[0])}"
    return None


def check_can_copy_experts(plan: Plan, ranks: Sequence[RankInfo]) -> None:
    """Refuse `spare_experts` on ranks that differ in how they pack an expert or compute with it."""
    if not plan.options.spare_experts:
        return
    first, *others = (rank for rank in ranks if rank.rank in plan.placement.target)
    for rank in others:
        if (rank.kernels, rank.arithmetic) != (first.kernels, first.arithmetic):
            raise ConfigError(
                f"spare_experts needs ranks that compute alike, but {_name(first)} has "
                f"{first.kernels} kernels ({first.arithmetic}) and {_name(rank)} has "
                f"{rank.kernels} kernels ({rank.arithmetic}); use hosts of one kind"
            )


def _ranks_facts(rank: RankInfo) -> Identity:
    return {"kernel backend": rank.kernels, "arithmetic": rank.arithmetic, _CHECKSUM: rank.checksum}


def _text_facts(encoder: PromptEncoder) -> Identity:
    """What turns a prompt into tokens, and tokens into text."""
    loaded, tokenizer = encoder.loaded, encoder.tokenizer
    ends = [loaded.named_tokens.get(role) for role in ("bos_token", "eos_token")]
    behaviour = [
        sorted(tokenizer.get_vocab().items()),
        [*ends, loaded.leading_ids, loaded.trailing_ids],
        tokenize(tokenizer, probe_text(loaded)),
    ]
    whole = tokenizer.to_str(), tokenizer.encode_special_tokens, sorted(loaded.named_tokens.items())
    return {
        "chat template": short_digest(sorted(encoder.template.texts.items())),
        "tokenizer": short_digest(behaviour),
        _TOKENIZER_FILES: short_digest(whole),
    }


def _compare_driver(own: Identity, first: Identity) -> None:
    for fact, value in own.items():
        if value != first.get(fact):
            raise EngineError(
                f"the driver on {socket.gethostname()} cannot serve: "
                f"{_difference(fact, value, first.get(fact))}; restore it, or start another engine"
            )


def _compare_rank(rank: RankInfo, first: Identity, plan: Plan) -> None:
    for fact, value in _ranks_facts(rank).items():
        if value == (expected := first.get(f"rank {rank.rank}'s {fact}")):
            continue
        problem = f"{_name(rank)} cannot serve: {_difference(fact, value, expected)}"
        if fact != _CHECKSUM:
            raise EngineError(f"{problem}; all hosts of an engine must compute alike")
        parts = (part for tensor in plan.target.tensors.values() for part in tensor.with_parts())
        sources = " or ".join(sorted({part.source for part in parts}))
        raise CheckpointError(f"{problem}; {sources} has changed, or that host has another copy")


def _difference(fact: str, value: str, expected: str | None) -> str:
    return f"its {fact} is {value!r}, and the engine's outputs so far came from {expected!r}"


def _name(rank: RankInfo) -> str:
    return f"rank {rank.rank} on {rank.host}"
