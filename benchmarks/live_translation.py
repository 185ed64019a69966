"""Ten sentences, fed word by word: a live session against translating each prefix afresh.

The contestants take turns a sentence at a time, so that a change in the machine's load hits all.
transformers has a process of its own: two OpenMP teams in one process slow each other down.
"""

import argparse
import multiprocessing
import time
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from functools import cache

import dist_specdec

SENTENCES = [
    "The museum opens at nine and closes early on Sundays.",
    "My sister bought a small house near the river last spring.",
    "We must finish the report before the meeting on Thursday afternoon.",
    "The doctor said that the child should stay at home.",
    "Prices have risen sharply this year, especially for food and energy.",
    "If the weather is good tomorrow, we will walk there.",
    "The committee thanks all members for their work.",
    "Many young people leave the village because they cannot find a job.",
    "Our train was late, so we missed the concert.",
    "The new bridge connects the harbour with the city centre.",
]
PARTS = ("encode_s", "draft_s", "verify_s")


@cache
def _peer(target: str, dtype: str, threads: int):
    import torch
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    torch.set_num_threads(threads)
    model = AutoModelForSeq2SeqLM.from_pretrained(target, dtype=getattr(torch, dtype))
    return AutoTokenizer.from_pretrained(target), model


def _peer_translate(args: argparse.Namespace, text: str) -> list[int]:
    tokenizer, model = _peer(args.target, args.dtype, args.threads)
    inputs = tokenizer(text, return_tensors="pt")
    return model.generate(**inputs, max_new_tokens=args.max_tokens, do_sample=False)[0, 1:].tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="google/flan-t5-base")
    parser.add_argument("--draft", default="google/flan-t5-small", help="or none")
    parser.add_argument("--prefix", default="translate English to German: ")
    parser.add_argument("--dtype", default="bfloat16", choices=["float32", "bfloat16"])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--chain", default="auto")
    parser.add_argument("--sentences", type=int, default=len(SENTENCES))
    parser.add_argument("--max-tokens", type=int, default=48)
    args = parser.parse_args()

    peer = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    engine = dist_specdec.start(
        args.target,
        draft=None if args.draft == "none" else args.draft,
        chain=args.chain,
        dtype=args.dtype,
        threads=args.threads,
        device="cpu",
        runtime="local",
    )
    session = engine.live(args.prefix, max_tokens=args.max_tokens)
    totals: defaultdict[str, Counter] = defaultdict(Counter)

    def counted(name: str, result: dist_specdec.Result) -> list[int]:
        totals[name].update({key: getattr(result.stats, key) for key in (*PARTS, "rounds")})
        return result.token_ids

    def live(text: str) -> list[int]:
        return counted("live", session.update(text).result)

    def plain(text: str) -> list[int]:
        result = engine.generate(args.prefix + text, chain=0, max_tokens=args.max_tokens)
        return counted("plain", result)

    def transformers(text: str) -> list[int]:
        return peer.submit(_peer_translate, args, args.prefix + text).result()

    contestants = [live, plain, transformers]
    for contestant in contestants:
        contestant("This sentence only warms them up.")
    totals.clear()
    outputs = defaultdict(list)
    for number, sentence in enumerate(SENTENCES[: args.sentences]):
        session.reset()
        words, turn = sentence.split(), number % len(contestants)
        for contestant in contestants[turn:] + contestants[:turn]:
            began = time.perf_counter()
            for count in range(1, len(words) + 1):
                outputs[contestant.__name__].append(contestant(" ".join(words[:count])))
            totals[contestant.__name__]["wall"] += time.perf_counter() - began
    engine.close()
    peer.shutdown()

    updates, tokens = len(outputs["live"]), sum(map(len, outputs["live"]))
    print(f"{updates} updates, {tokens} tokens, {args.dtype}, {args.threads} threads; ms an update")
    print(f"{'':13}{'total':>8}{'encoder':>9}{'draft':>9}{'verify':>9}{'rest':>9}{'rounds':>8}")
    for name in ("live", "plain", "transformers"):
        own = totals[name]
        line = f"{name:13}{1000 * own['wall'] / updates:8.1f}"
        if own["rounds"]:
            parts = [own[key] for key in PARTS]
            parts.append(own["wall"] - sum(parts))  # mostly first passes that had no drafts
            line += "".join(f"{1000 * part / updates:9.1f}" for part in parts)
            line += f"{own['rounds'] / updates:8.1f}"
        print(line)
    for name in ("plain", "transformers"):
        same = sum(a == b for a, b in zip(outputs["live"], outputs[name], strict=True))
        ratio = totals[name]["wall"] / totals["live"]["wall"]
        print(f"live is {ratio:.2f}x {name}; {same} of {updates} updates have the same tokens")


if __name__ == "__main__":
    main()
