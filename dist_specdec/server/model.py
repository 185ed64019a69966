"""What the server needs to know of the engine's model: its tokens, marks and template."""

import re
import time
from collections.abc import Callable
from functools import lru_cache

from dist_specdec.config.plan import Plan
from dist_specdec.errors import RequestError
from dist_specdec.server.calls import CALL_MARKS, CALL_OPEN
from dist_specdec.server.messages import Json, fold_results
from dist_specdec.server.replies import THOUGHTS
from dist_specdec.text.prompts import PromptEncoder
from dist_specdec.text.stream import special_ids

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# Byte-level BPE spells a printable byte as itself, and the others as U+0100 onwards.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + place): byte for place, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}

_PROBE_TOOL = {"name": "probe_declared", "description": "", "parameters": {}}
_PROBE_CALL = {"id": "a", "type": "function", "function": {"name": "probe_called", "arguments": {}}}
_PROBE: list[Json] = [
    {"role": "user", "content": "?"},
    {"role": "assistant", "content": "", "tool_calls": [_PROBE_CALL]},
    {"role": "tool", "content": "probe_result", "tool_call_id": "a", "name": "probe_called"},
]
_PROBE_SIGNS = ("probe_declared", f"{CALL_OPEN}call:probe_called", "response:probe_called")

History = Callable[[list[Json]], list[Json]]


class Model:
    def __init__(self, plan: Plan, name: str | None) -> None:
        self.name, self.created = name or plan.options.target, int(time.time())
        self.max_seq_len = plan.max_seq_len
        self.capacity = plan.options.max_batch + plan.options.max_queue
        self.encoder, self._continues = PromptEncoder(plan), not plan.target.shape.encoder
        self.tokenizer = self.encoder.tokenizer
        self.special = special_ids(self.tokenizer)
        self._added = {n: t.content for n, t in self.tokenizer.get_added_tokens_decoder().items()}
        self._byte_level = "ByteLevel" in repr(self.tokenizer.decoder)
        self.token_bytes = lru_cache(maxsize=1 << 16)(self._token_bytes)
        pairs = [(opens, closes) for opens, _, closes in THOUGHTS]
        self.thought_marks: tuple[str, ...] = next(filter(self._has, pairs), ())
        # How the template wants tool results, or None if the model cannot use tools.
        ways: list[History] = [list, fold_results] if self._has(CALL_MARKS) else []
        self.tool_history = next(filter(self._renders_tools, ways), None)

    def reopen_turn(self, prompt: list[int], variables: Json) -> list[int]:
        """Gemma 4's template leaves the model's turn open after tool results. But if text came
        with the calls, it ends the turn with that text, and opens none for the answer.
        """
        end = self.tokenizer.decode(prompt[-2:], skip_special_tokens=False)
        if not end.rstrip().endswith("<turn|>"):
            return prompt
        bare = self.encoder.render(_PROBE[:1], variables | {"add_generation_prompt": False})
        opening = self.encoder.render(_PROBE[:1], variables).removeprefix(bare)
        return [*prompt, *self.tokenizer.encode(opening, add_special_tokens=False).ids]

    def lost_space(self, prompt: list[int], token: int) -> bool:
        """Whether output that starts with `token` lacks the space that parts it from `prompt`.

        SentencePiece's decoders, such as Llama 2's, drop the first space of any text.
        """
        decode, end = self.tokenizer.decode, prompt[-1:]
        return self._continues and decode([*end, token]) == f"{decode(end)} {decode([token])}"

    def _has(self, tokens: tuple[str, ...]) -> bool:
        return set(tokens) <= set(self._added.values())

    def _renders_tools(self, arrange: History) -> bool:
        """A template that knows nothing of tools drops them silently, so try it."""
        tools = [{"type": "function", "function": _PROBE_TOOL}]
        try:
            text = self.encoder.render(arrange(_PROBE), {"tools": tools})
        except RequestError:
            return False
        return all(sign in text for sign in _PROBE_SIGNS)

    def _token_bytes(self, token: int) -> bytes:
        """Decoding it alone would lose a leading space, or part of a character."""
        name: str = self.tokenizer.id_to_token(token) or ""  # a padding row has none
        if token in self._added:
            return name.encode()
        if self._byte_level and set(name) <= _BYTE_OF.keys():
            return bytes(_BYTE_OF[letter] for letter in name)
        if byte := _BYTE_TOKEN.fullmatch(name):
            return bytes.fromhex(byte[1])
        return name.replace("\u2581", " ").encode()
