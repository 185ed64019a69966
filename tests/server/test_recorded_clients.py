"""The requests that real clients sent, as tests/real_clients/run recorded them, on a tiny model."""

import json

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.server.servers import CHAT, MODEL, events
from tests.support import ROOT

RECORDED = ROOT / "tests" / "real_clients" / "recorded"
CLIENTS = ["agents-sdk", "guidellm", "instructor", "langchain", "lm-eval", "pydantic-ai"]
TOKENS = 32  # most clients set no limit; a call that is forced has its name by then


def for_the_tiny_model(body):
    body = body | {"model": MODEL, "seed": 0}
    if "messages" in body:
        return {"max_tokens": TOKENS} | body
    return body | {"prompt": [[200 + token % 800 for token in ids] for ids in body["prompt"]]}


@pytest.mark.parametrize("client", CLIENTS)
def test_its_requests_are_answered_in_the_types_of_openais_client(real, client):
    requests = [json.loads(line) for line in (RECORDED / f"{client}.jsonl").open()]
    assert any(request["body"] for request in requests)
    for request in requests:
        path, body = request["path"], request["body"] and for_the_tiny_model(request["body"])
        status, answer = real.ask(path, body)
        assert status == 200, (body, answer)
        if body is None:
            continue
        if path != CHAT:  # lm-eval reads all entries between the first and the last
            logprobs = answer["choices"][0]["logprobs"]
            assert len(logprobs["token_logprobs"]) == len(body["prompt"][0]) + 1
            for column in logprobs.values():  # OpenAI's types do not allow its own first nulls
                del column[0]
            replies = [Completion.model_validate(answer, strict=True)]
        elif body.get("stream"):
            replies = [
                ChatCompletionChunk.model_validate(each, strict=True) for each in events(answer)
            ]
        else:
            replies = [ChatCompletion.model_validate(answer, strict=True)]
        assert [choice for reply in replies for choice in reply.choices][-1].finish_reason
        assert {reply.system_fingerprint for reply in replies} == {real.engine.status().fingerprint}
        if body.get("tool_choice", "auto") != "auto":
            choices = [choice for reply in replies for choice in reply.choices]
            said = [choice.delta if body.get("stream") else choice.message for choice in choices]
            call = next(call for each in said for call in each.tool_calls or [])
            assert call.function.name in [tool["function"]["name"] for tool in body["tools"]]
