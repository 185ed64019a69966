"""A chat's messages and tools, as one request to the engine."""

from dataclasses import replace

from dist_specdec.config.request import Request, make_params, make_request
from dist_specdec.server.enforcement import enforced_calls, needs_grammar
from dist_specdec.server.errors import unsupported
from dist_specdec.server.messages import Message
from dist_specdec.server.model import ServedModel
from dist_specdec.server.tool_formats.interface import ToolFormat
from dist_specdec.server.tool_formats.registry import TOOL_FORMATS
from dist_specdec.server.tools import ToolFields
from dist_specdec.server.validation import Json


def chat_request(
    history: list[Message],
    body: ToolFields,
    values: Json,
    model: ServedModel,
    any_length: bool = False,
) -> Request:
    """The request for a chat, with its prompt encoded. `values` are those for `Params`.

    For `any_length`, see `Framing.encode`.
    """
    messages = [message.for_template() for message in history]
    offers_tools = bool(body.tools) and body.tool_choice.mode != "none"
    tool_format = model.tool_format
    if offers_tools or any("tool_calls" in message for message in messages):
        if not tool_format:
            why = (
                "this model's tokenizer and chat template have no known format of tool calls "
                f"({'; '.join(TOOL_FORMATS)})"
            )
            raise unsupported("tools" if offers_tools else "tool_calls", why)
        messages = tool_format.arrange_history(messages)
    request = replace(make_request(messages, values), kept_tokens=model.thought_delimiters)
    if offers_tools and tool_format:
        request = _with_tools(request, body, values, tool_format)
    prompt = model.encoder.framing.encode(request, any_length)
    if tool_format:
        prompt = tool_format.finish_prompt(prompt, request.params.chat_template_kwargs)
    return replace(request, prompt=prompt)


def _with_tools(
    request: Request, body: ToolFields, values: Json, tool_format: ToolFormat
) -> Request:
    """`request`, with the tools shown to the model, and its calls kept, limited and enforced."""
    params = request.params
    syntax = tool_format.syntax([tool.function.name for tool in body.tools])
    variables = tool_format.declare([tool.for_template() for tool in body.tools])
    values = values | {"chat_template_kwargs": params.chat_template_kwargs | variables}
    enforces = needs_grammar(body, params, syntax)
    if not (enforces or body.parallel_tool_calls):
        call_end = tool_format.tokenizer.token_to_id(syntax.closes)
        values["stop_token_ids"] = [*params.stop_token_ids, call_end]
    params = make_params(values)  # which also bounds the depth of the tools' schemas
    return replace(
        request,
        params=params,
        kept_tokens=request.kept_tokens + syntax.delimiters,
        calls=enforced_calls(body, params, tool_format, syntax) if enforces else None,
    )
