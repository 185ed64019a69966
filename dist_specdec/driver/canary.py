"""A harmless request of the driver's own, for when no client's request can be trusted."""

from dist_specdec.config.request import Request, make_params
from dist_specdec.driver.generation import Generation
from dist_specdec.driver.variant import Variant
from dist_specdec.text.stream import TextStream

_PROMPT = [0]
_TOKENS = 64  # another takes over if it is needed for longer


class Canary:
    """A request that shows that the ranks work, and that gives a suspect a batch-mate.

    `Isolation` starts and ends it. Nobody reads its output.
    """

    def __init__(self, variant: Variant, suspect: Generation) -> None:
        """Put it first in the queue. From `suspect` it takes a decoder's start, if there is one."""
        params = make_params({"max_tokens": _TOKENS, "ignore_eos": True, "seed": 0})
        request = Request(_PROMPT, params)
        text = TextStream(variant.encoder.tokenizer, frozenset(), params.stop)
        start = suspect.tokens[: suspect.prompt_len] if suspect.source.tokens else None
        self.generation = Generation(
            request, _PROMPT, variant.plan, text, deliver=lambda delta: None, start=start
        )
        self._scheduler = variant.scheduler
        self._scheduler.waiting.appendleft(self.generation)

    def end(self) -> None:
        self._scheduler.end(self.generation, "cancelled")
