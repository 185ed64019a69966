from tests.builders import local
from tests.models import seq2seq_models as small
from tests.models.seq2seq_models import LANGUAGES
from tests.server.servers import CHAT, COMPLETIONS, MODEL, in_process


def test_both_routes_translate_and_a_missing_language_is_a_bad_request():
    fields = {"model": MODEL, "temperature": 0, "max_tokens": 12}
    turn = {"role": "user", "content": "a cat"}
    with local(small.folder("m2m_100")) as engine, in_process(engine._driver) as client:
        text = engine.generate("a cat", max_tokens=12, **LANGUAGES).text
        _, completion = client.ask(COMPLETIONS, {"prompt": "a cat", **fields, **LANGUAGES})
        _, chat = client.ask(CHAT, {"messages": [turn], **fields, **LANGUAGES})
        status, refusal = client.ask(COMPLETIONS, {"prompt": "a cat", **fields})
    assert completion["choices"][0]["text"] == chat["choices"][0]["message"]["content"] == text
    assert completion["usage"]["prompt_tokens"] == len(small.inputs("m2m_100", "a cat")[0])
    assert status == 400
    assert "needs target_lang" in refusal["error"]["message"]
