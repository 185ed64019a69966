"""Tokenizers and chat templates with each format of tool calls, in layouts of our own."""

import json
from dataclasses import replace

from dist_specdec.server.model import ServedModel
from dist_specdec.server.parsing import parse_request
from tests.server.servers import HELLO
from tests.support import GEMMA

_TEMPLATE = """
{%- for tool in tools or [] %}{{ tool.function.name }} is a tool. {% endfor %}HINT
{%- for m in messages %}BEGIN{{ m.role }}HEADER{{ m.content }}
    {%- for c in m.tool_calls or [] %}CALL{% endfor %}END
{%- endfor %}{% if add_generation_prompt %}BEGINassistantHEADER{% endif %}"""
_NAME, _ARGUMENTS = "{{ c.function.name }}", "{{ c.function.arguments | tojson }}"
_TAGS = ["<tool_call>", "</tool_call>"]
# For each format: its tokens, and what stands for HINT, HEADER and CALL in the template.
_FORMATS = {
    "gemma4": (
        ["<|tool_call>", "<tool_call|>", '<|"|>'],
        "",
        "{{ '\\n' }}{% if m is defined and m.role == 'tool' %}response:{{ m.name }}{% endif %}",
        f"<|tool_call>call:{_NAME}{_ARGUMENTS}<tool_call|>",
    ),
    "qwen": (
        _TAGS,
        "",
        "{{ '\\n' }}",
        f'<tool_call>{{"name": "{_NAME}", "arguments": {_ARGUMENTS}}}</tool_call>',
    ),
    # It explains calls, and then drops those that were made.
    "smollm3": (_TAGS, '<tool_call>{"name": N, "arguments": A}</tool_call>', "{{ '\\n' }}", ""),
    "llama3": (
        ["<|python_tag|>", "<|end_header_id|>"],
        "",
        "<|end_header_id|>{{ '\\n\\n' }}",
        f'{{"name": "{_NAME}", "parameters": {_ARGUMENTS}}}',
    ),
}
SYNTAXES = ("gemma4", "qwen", "llama3")


def tool_folder(folder, name, base=GEMMA, spare=range(46, 49), turn=("<|turn>", "<turn|>")):
    """A new `folder` with the tokenizer of `base`, whose `spare` ids become the format's tokens."""
    tokens, hint, header, call = _FORMATS[name]
    renamed = dict(zip(spare, tokens, strict=False))
    whole = json.loads((base / "tokenizer.json").read_text())
    vocab = whole["model"]["vocab"]
    if name != "gemma4" and "<|channel>" in vocab:
        renamed |= {vocab["<|channel>"]: "<think>", vocab["<channel|>"]: "</think>"}
    whole["model"]["vocab"] = {renamed.get(number, text): number for text, number in vocab.items()}
    added = {token["id"]: token for token in whole["added_tokens"]}
    for number, text in renamed.items():
        is_special = "|" in text  # as in the real tokenizers
        added[number] = added[0] | {"id": number, "content": text, "special": is_special}
    whole["added_tokens"] = [added[number] for number in sorted(added)]
    config = json.loads((base / "tokenizer_config.json").read_text())
    config.pop("added_tokens_decoder", None)
    template = _TEMPLATE
    parts = {"BEGIN": turn[0], "END": turn[1], "HINT": hint, "HEADER": header, "CALL": call}
    for mark, text in parts.items():
        template = template.replace(mark, text)
    folder.mkdir()
    (folder / "tokenizer.json").write_text(json.dumps(whole))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "chat_template.jinja").write_text(template)
    return folder


def served_model(plan, folder):
    return ServedModel(replace(plan, tokenizer_source=str(folder)), "tiny")


def tool(name, parameters=None, **fields):
    return {"type": "function", "function": {"name": name, "parameters": parameters} | fields}


def chat_request(model, **fields):
    """The engine's request for a chat's body."""
    body = json.dumps({"messages": HELLO} | fields).encode()
    return parse_request(body, True, model).requests[0]


def gemma_text(value):
    """A value as Gemma 4's template prints a call's arguments."""
    if isinstance(value, str):
        return f'<|"|>{value}<|"|>'
    if isinstance(value, dict):
        keys = sorted(value, key=str.lower)
        return "{" + ",".join(f"{key}:{gemma_text(value[key])}" for key in keys) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(gemma_text, value)) + "]"
    return json.dumps(value)


def call_text(syntax, name, arguments):
    """A call as the models of this format write it."""
    if syntax == "gemma4":
        return f"<|tool_call>call:{name}{gemma_text(arguments)}<tool_call|>"
    key = "parameters" if syntax == "llama3" else "arguments"
    text = json.dumps({"name": name, key: arguments}, ensure_ascii=False)
    return text if syntax == "llama3" else f"<tool_call>\n{text}\n</tool_call>"
