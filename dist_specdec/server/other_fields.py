"""The fields of OpenAI's and vLLM's bodies that this server has no code for."""

from collections.abc import Iterable
from typing import Any

from dist_specdec.server.errors import unsupported
from dist_specdec.server.validation import LONGEST_KEY, Json

# These cannot change an answer, so any value will do.
HARMLESS = {
    *("user", "metadata", "safety_identifier", "service_tier", "prediction"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
    # vLLM's
    *("request_id", "session_id", "guided_decoding_backend", "spaces_between_special_tokens"),
}

_NO_BEAMS = "there is no beam search; use n, with logprobs"
# For each field, the values that ask for nothing, and what to say of any other.
NOT_IMPLEMENTED: dict[str, tuple[list[Any], str]] = {
    "store": ([False], "nothing is stored"),
    "echo": ([False], "only /v1/completions echoes; to score a chat, use prompt_logprobs"),
    "suffix": ([""], "the model cannot insert"),
    "best_of": ([1], "use n, with logprobs"),
    "modalities": ([["text"]], "the model writes only text"),
    "verbosity": (["medium"], "ask for it in the prompt"),
    "functions": ([[]], "use tools"),
    "function_call": (["none"], "use tools"),
    # vLLM's
    "add_special_tokens": ([False], "a chat has only the special tokens that its template writes"),
    "allowed_token_ids": ([], "use choice or regex, or a logit_bias of 100"),
    "bad_words": ([[]], "use a logit_bias of -100"),
    "cache_salt": ([], "all clients share the prefix cache, which --no-prefix-cache turns off"),
    "chat_template": ([], "templates come from the tokenizer's folder; see --tokenizer-path"),
    "early_stopping": ([False], _NO_BEAMS),
    "length_penalty": ([1], _NO_BEAMS),
    "use_beam_search": ([False], _NO_BEAMS),
    "guided_grammar": ([], "use a JSON schema, a regex or a choice"),
    "guided_whitespace_pattern": ([], "the whitespace in JSON cannot be set"),
    "include_reasoning": ([True], "leave reasoning_content unread, or set reasoning_effort"),
    "include_stop_str_in_output": ([False], "text ends before a stop string; use return_token_ids"),
    "priority": ([0], "requests are served in the order of their arrival"),
    "return_tokens_as_token_ids": ([False], "use return_token_ids"),
    "skip_special_tokens": ([True], "use return_token_ids, and /detokenize"),
    "truncate_prompt_tokens": ([], "cut the ids that /tokenize gives, and send those"),
    "vllm_xargs": ([{}], "there are no plug-ins"),
}


def refuse_other_fields(fields: Json, implemented: Iterable[str]) -> None:
    """Refuse what is unknown or not implemented, since ignoring it could change the answer."""
    for key in sorted(fields.keys() - implemented - HARMLESS):
        neutral, why = NOT_IMPLEMENTED.get(key, ([], "this route has no such field"))
        if fields[key] not in neutral:
            raise unsupported(key[:LONGEST_KEY], why)
