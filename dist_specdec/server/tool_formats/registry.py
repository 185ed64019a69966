"""The known formats of tool calls, and finding the one that a model uses."""

from collections.abc import Callable

from dist_specdec.server.tool_formats import gemma4
from dist_specdec.server.tool_formats.interface import ToolFormat
from dist_specdec.text.prompts import PromptEncoder

# By the name that a refusal shows. The first that detects its format is used.
TOOL_FORMATS: dict[str, Callable[[PromptEncoder], ToolFormat | None]] = {
    "Gemma 4": gemma4.detect,
}


def find_tool_format(encoder: PromptEncoder) -> ToolFormat | None:
    """The format that the model's tokenizer and template have, or None if it cannot use tools."""
    for detect in TOOL_FORMATS.values():
        if tool_format := detect(encoder):
            return tool_format
    return None
