"""Choose and tokenize Spec-Bench questions."""

import json
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Prompt:
    question_id: int
    category: str
    token_ids: list[int]


def load_prompts(path: Path, count: int, model: str) -> list[Prompt]:
    """The first turns of `count` questions, taken round-robin over categories in file order."""
    from transformers import AutoTokenizer

    by_category: dict[str, list[dict[str, Any]]] = {}
    for line in filter(str.strip, path.read_text(encoding="utf-8").split("\n")):
        question = json.loads(line)
        by_category.setdefault(question["category"], []).append(question)
    questions = [each for row in zip_longest(*by_category.values()) for each in row if each]

    tokenizer = AutoTokenizer.from_pretrained(model)
    prompts = []
    for question in questions[:count]:
        messages = [{"role": "user", "content": question["turns"][0]}]
        text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        token_ids = tokenizer.encode(text, add_special_tokens=False)
        prompts.append(Prompt(question["question_id"], question["category"], token_ids))
    return prompts
