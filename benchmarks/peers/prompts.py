"""Choose and tokenize Spec-Bench's questions, and the articles within them."""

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
    for question in _questions(path):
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


def load_passages(path: Path, count: int, length: int, model: str) -> list[list[int]]:
    """The first `length` tokens of the first `count` articles to summarize that have so many."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)
    articles = [
        tokenizer.encode(question["turns"][0].removeprefix("Summarize: "))
        for question in _questions(path)
        if question["category"] == "summarization"
    ]
    return [ids[:length] for ids in articles if len(ids) >= length][:count]


def _questions(path: Path) -> list[dict[str, Any]]:
    lines = path.read_text(encoding="utf-8").split("\n")
    return [json.loads(line) for line in lines if line.strip()]
