"""Whether a chat model gets transformers' prompt ids here, and log-probabilities as good as theirs.

    python benchmarks/fidelity.py MODEL

The engine continues a few prompts in bf16, at TP 1 and 2. transformers then reads the same tokens,
in fp32 and in bf16. An error is the distance from transformers' fp32 log-probability, for each of
the likeliest tokens at each step. The command fails if any prompt's ids differ, or if the engine's
mean error exceeds that of transformers' bf16.

It holds one model at a time, and so needs about 4 bytes a parameter.
"""

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import dist_specdec
from dist_specdec import Result

DEGREES = (1, 2)
STEPS = 12  # tokens generated for each prompt
LIKELIEST = 20  # tokens compared at each step

_WEATHER = {
    "name": "get_weather",
    "description": "Today's weather in a city.",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}},
}
_LEDGER = " ".join(f"On day {day} we sold {day * 37 % 101} loaves." for day in range(1, 31))


def _chat(*turns: tuple[str, str], **variables: Any) -> dict[str, Any]:
    messages = [{"role": role, "content": content} for role, content in turns]
    return {"prompt": messages, "chat_template_kwargs": variables}


REQUESTS = [
    {"prompt": "The three primary colours are", "raw": True},
    _chat(("user", "Why is the sky blue?")),
    _chat(
        ("system", "Réponds en français."),
        ("user", "How do you write Tokyo?"),
        ("assistant", "東京 🗼"),
        ("user", "And Kyoto?"),
        enable_thinking=False,
    ),
    _chat(("user", "Is it raining in Oslo?"), tools=[{"type": "function", "function": _WEATHER}]),
    _chat(("user", f"{_LEDGER} Which day was best?"), enable_thinking=False),
]


def prompt_ids(model: str) -> list[list[int]]:
    """transformers' ids for each request."""
    tokenizer = AutoTokenizer.from_pretrained(model)
    return [
        tokenizer(request["prompt"])["input_ids"]
        if request.get("raw")
        else tokenizer.apply_chat_template(
            request["prompt"], add_generation_prompt=True, **request["chat_template_kwargs"]
        )["input_ids"]
        for request in REQUESTS
    ]


def generate(model: str, tp: int) -> list[Result]:
    """The engine's greedy continuation of each request."""
    with dist_specdec.start(model, tp=tp, dtype="bfloat16", max_seq_len=2048) as engine:
        return [
            engine.generate(**request, max_tokens=STEPS, ignore_eos=True, logprobs=LIKELIEST)
            for request in REQUESTS
        ]


def score(model: str, dtype: torch.dtype, results: list[Result]) -> np.ndarray:
    """transformers' log-probabilities of the tokens in `results`: `[results, STEPS, LIKELIEST]`."""
    reference = AutoModelForCausalLM.from_pretrained(model, dtype=dtype).requires_grad_(False)
    scores = []
    for result in results:
        ids = torch.tensor([result.prompt_token_ids + result.token_ids[:-1]])
        logits = reference(input_ids=ids, use_cache=False, logits_to_keep=STEPS).logits[0]
        likeliest = torch.tensor([list(step.top) for step in result.logprobs])
        scores.append(logits.float().log_softmax(-1).gather(1, likeliest))
    return torch.stack(scores).numpy()


def score_apart(model: str, dtype: torch.dtype, results: list[Result]) -> np.ndarray:
    """`score` in a process of its own, whose memory is certain to come back."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(score, model, dtype, results).result()


def report(
    tp: int, results: list[Result], ids: list[list[int]], fp32: np.ndarray, bf16: np.ndarray
) -> bool:
    """Print how one TP degree compares with transformers, and return whether it passes."""
    equal = [result.prompt_token_ids == own for result, own in zip(results, ids, strict=True)]
    engine = np.array([[list(step.top.values()) for step in each.logprobs] for each in results])
    ours, theirs = np.abs(engine - fp32), np.abs(bf16 - fp32)
    passes = all(equal) and bool(ours.mean() <= theirs.mean())
    print(f"TP {tp}: {'passes' if passes else 'FAILS'}")
    print(f"  prompt ids: {sum(equal)} of {len(equal)} equal, of lengths {list(map(len, ids))}")
    for name, errors in (("dist_specdec", ours), ("transformers", theirs)):
        print(f"  {name} in bf16: mean error {errors.mean():.4f}, largest {errors.max():.4f}")
    return passes


def main(model: str) -> bool:
    """Whether the model passes at every TP degree."""
    ids = prompt_ids(model)
    runs = [generate(model, tp) for tp in DEGREES]
    results = [result for run in runs for result in run]
    fp32 = np.split(score_apart(model, torch.float32, results), len(runs))
    bf16 = np.split(score_apart(model, torch.bfloat16, results), len(runs))
    verdicts = [report(tp, runs[n], ids, fp32[n], bf16[n]) for n, tp in enumerate(DEGREES)]
    return all(verdicts)


if __name__ == "__main__":
    sys.exit(not main(*sys.argv[1:]))
