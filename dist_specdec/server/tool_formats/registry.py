"""The known formats of tool calls, and finding the one that a model uses."""

from collections.abc import Callable

from dist_specdec.server.tool_formats.gemma4 import Gemma4Tools
from dist_specdec.server.tool_formats.interface import ToolFormat
from dist_specdec.server.tool_formats.llama3 import Llama3Tools
from dist_specdec.server.tool_formats.tagged_json import TaggedJsonTools
from dist_specdec.text.prompts import PromptEncoder

# By the name that a refusal shows. The first that detects its format is used.
TOOL_FORMATS: dict[str, Callable[[PromptEncoder], ToolFormat | None]] = {
    "Gemma 4": Gemma4Tools.detect,
    "Qwen and SmolLM3": TaggedJsonTools.detect,
    "Llama 3": Llama3Tools.detect,
}


def find_tool_format(encoder: PromptEncoder) -> ToolFormat | None:
    """The format that the model's tokenizer and template have, or None if it cannot use tools."""
    for detect in TOOL_FORMATS.values():
        if tool_format := detect(encoder):
            return tool_format
    return None
