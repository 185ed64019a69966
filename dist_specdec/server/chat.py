"""A chat's messages and tools, as one request to the engine."""

from dataclasses import replace

from dist_specdec.config.request import Request, make_params, make_request
from dist_specdec.server.errors import unsupported
from dist_specdec.server.messages import Message
from dist_specdec.server.model import ServedModel
from dist_specdec.server.tool_formats.registry import TOOL_FORMATS
from dist_specdec.server.tools import ToolFields
from dist_specdec.server.validation import Json


def chat_request(
    history: list[Message], body: ToolFields, values: Json, model: ServedModel
) -> Request:
    """The request for a chat, with its prompt encoded. `values` are those for `Params`."""
    params = make_params(values)
    messages = [message.for_template() for message in history]
    tools = [tool.for_template() for tool in body.tools] if body.tool_choice == "auto" else []
    delimiters = model.thought_delimiters
    if tools or any("tool_calls" in message for message in messages):
        if not (tool_format := model.tool_format):
            formats = " or ".join(f"{name}'s" for name in TOOL_FORMATS)
            why = f"this model's tokenizer and chat template do not have {formats} tool calls"
            raise unsupported("tools" if tools else "tool_calls", why)
        messages = tool_format.arrange_history(messages)
        if tools:
            if params.json_schema is not None:
                raise unsupported("response_format", "a schema leaves no room for tool calls")
            delimiters += tool_format.syntax.delimiters
            values["chat_template_kwargs"] = params.chat_template_kwargs | {"tools": tools}
            if not body.parallel_tool_calls:
                call_end = model.tokenizer.token_to_id(tool_format.syntax.closes)
                values["stop_token_ids"] = [*params.stop_token_ids, call_end]
    request = replace(make_request(messages, values), kept_tokens=delimiters)
    prompt = model.encoder.encode(request)
    if model.tool_format:
        prompt = model.tool_format.finish_prompt(prompt, request.params.chat_template_kwargs)
    return replace(request, prompt=prompt)
