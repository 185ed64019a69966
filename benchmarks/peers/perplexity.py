"""State each contestant's perplexity on the same tokens: the starts of Spec-Bench's articles.

    perplexity.py Q --peers peers dist_specdec:0,quantize=int4 llama.cpp:0,quantize=q4_0

Each passage is read from an empty cache, and every token but its first is scored. One engine is in
memory at a time.
"""

import argparse
import math
from statistics import fmean, stdev

from launching import common_parser, run, started
from process import WorkerError
from prompts import load_passages

SCORERS = ("dist_specdec", "llama.cpp")


def parse_options() -> argparse.Namespace:
    parser = common_parser(__doc__)
    parser.add_argument("--passages", type=int, default=12)
    parser.add_argument("--tokens", type=int, default=256, help="in each passage")
    options = parser.parse_args()
    if options.passages < 2 or not 2 <= options.tokens <= options.max_seq_len:
        parser.error("--passages must be at least 2, and --tokens from 2 to --max-seq-len")
    if any(each.engine not in SCORERS for each in options.contestants):
        parser.error(f"only {' and '.join(SCORERS)} can be scored")
    return options


def state_perplexities(options: argparse.Namespace) -> None:
    passages = load_passages(options.questions, options.passages, options.tokens, options.target)
    if len(passages) < options.passages:
        raise WorkerError(f"only {len(passages)} articles have {options.tokens} tokens")
    print(f"{options.passages * (options.tokens - 1)} tokens are scored")
    first: list[float] = []
    for contestant in options.contestants:
        with started(contestant, options, "scorer") as scorer:
            scorer.wait_until_loaded()
            losses = [-fmean(scorer.ask({"token_ids": ids})["logprobs"]) for ids in passages]
        line = f"{contestant.name}: perplexity {math.exp(fmean(losses)):.3f}"
        if first:
            excess = [loss - base for loss, base in zip(losses, first, strict=True)]
            error = stdev(excess) / math.sqrt(len(excess))
            line += (
                f", {fmean(excess):+.4f} nats a token over the first (standard error {error:.4f})"
            )
        print(line, flush=True)
        first = first or losses


if __name__ == "__main__":
    run(state_perplexities, parse_options())
