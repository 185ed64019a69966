"""Choosing a replica for a request: the one that has its prefix cached, or else the least busy.

The client does not see the replicas' caches. It remembers where it sent each prompt, as hashes of
the prompt's beginnings, which needs no tokenizer.
"""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from dist_specdec.config.caches import PAGE
from dist_specdec.config.request import Request
from dist_specdec.results import Result

_REMEMBERED = 50_000  # prefixes; a prompt of 8,000 tokens leaves a dozen
_PAGE_CHARACTERS = 4 * PAGE  # about as much text as a page of KV holds
_LEAST_SHARE = 0.25  # of a prompt, that must be cached for a busier replica to be worth it

Units = str | tuple[int, ...]  # a prompt's characters, or its token ids


@dataclass(slots=True)
class _Prefix:
    """A beginning that some prompts had."""

    replicas: set[int] = field(default_factory=set)  # that were sent one
    prompts: int = 0


class Router:
    """A client's memory of which replica was sent which prompts, and the choice made from it.

    A prompt that goes on from one earlier prompt, as a chat's next turn does, follows it unless
    that replica is overfull. A prefix that many share, such as a system prompt, only breaks ties:
    it is worth caching everywhere, and following it would leave the other replicas idle.
    """

    def __init__(self) -> None:
        self._prefixes: OrderedDict[int, _Prefix] = OrderedDict()  # by hash, stalest first
        self._turns: dict[int, int] = {}  # by replica, when it was last chosen

    def choose(self, request: Request, loads: Mapping[int, int], max_batch: int) -> int:
        """One of the replicas in `loads`, which has each one's open requests."""
        keys = _prefix_keys(_units(request.prompt))
        cached = dict.fromkeys(loads, 0)  # pages of the prompt
        is_one_conversation = False
        known = {key: pages for pages, key in enumerate(keys, 1) if key in self._prefixes}
        for key, pages in known.items():
            prefix = self._prefixes[key]
            if holders := prefix.replicas & cached.keys():
                cached |= dict.fromkeys(holders, pages)
                is_one_conversation = prefix.prompts == 1

        chosen = min(loads, key=lambda at: (loads[at], -cached[at], self._turns.get(at, 0)))
        warmest = max(loads, key=lambda at: (cached[at], -loads[at]))
        is_worth_it = cached[warmest] >= _LEAST_SHARE * len(keys)
        has_room = loads[warmest] < max(max_batch, loads[chosen] + max_batch / 2)
        if is_one_conversation and is_worth_it and has_room and cached[warmest] > cached[chosen]:
            chosen = warmest

        self._turns[chosen] = 1 + max(self._turns.values(), default=0)
        for key in {*known, *_landmarks(keys)}:
            self._remember(key, chosen).prompts += not request.progress
        return chosen

    def note_answer(self, request: Request, result: Result, replica: int) -> None:
        """Remember a prompt with its answer, which is how the next turn will begin."""
        prompt = request.prompt
        if isinstance(prompt, str):
            units: Units = prompt + result.text
        elif _is_chat(prompt):
            units = _units([*prompt, {"role": "assistant", "content": result.text}])
        else:
            units = (*result.prompt_token_ids, *result.token_ids)
        for key in _landmarks(_prefix_keys(units)):
            prefix = self._remember(key, replica)
            prefix.prompts = max(prefix.prompts, 1)

    def _remember(self, key: int, replica: int) -> _Prefix:
        prefix = self._prefixes.setdefault(key, _Prefix())
        prefix.replicas.add(replica)
        self._prefixes.move_to_end(key)
        if len(self._prefixes) > _REMEMBERED:
            self._prefixes.popitem(last=False)
        return prefix


def _is_chat(prompt: Sequence[Any]) -> bool:
    return bool(prompt) and isinstance(prompt[0], dict)


def _units(prompt: Sequence[Any]) -> Units:
    """A prompt as one sequence, which the prompt of a chat's next turn begins with.

    Roles are left out, so that a chat also follows its first turn if that was a plain string.
    """
    if isinstance(prompt, str):
        return prompt
    if _is_chat(prompt):
        return "".join(str(message.get("content")) for message in prompt)
    return tuple(prompt)


def _prefix_keys(units: Units) -> list[int]:
    """A hash for each whole page of a prompt, which stands for all of it up to that page's end."""
    page = _PAGE_CHARACTERS if isinstance(units, str) else PAGE
    keys = [0]
    for end in range(page, len(units) + 1, page):
        keys.append(hash((keys[-1], units[end - page : end])))
    return keys[1:]


def _landmarks(keys: list[int]) -> list[int]:
    """The keys worth remembering: the last, and those of 1, 2, 4, 8 pages and so on."""
    return [keys[2**power - 1] for power in range(len(keys).bit_length())] + keys[-1:]
