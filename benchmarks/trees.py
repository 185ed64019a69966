"""The tokens that a round yields with trees of drafts, against a chain of 15.

    python benchmarks/trees.py PROMPTS --draft DRAFT [--target TARGET] [--temperature T]

Nothing is timed. Every shape must give the same tokens. Rounds that the length limit cut short are
left out.
"""

import argparse
from pathlib import Path
from statistics import mean

import dist_specdec
from dist_specdec.client.prompts_file import read_prompts
from dist_specdec.tools.bench.sweep import spread

CHAIN = 15


def main() -> None:
    parser = argparse.ArgumentParser(description="Compare the tokens a round of trees and a chain.")
    parser.add_argument("prompts", type=Path)
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--draft", required=True)
    parser.add_argument("--trees", default="15,31", help="their drafts, with commas")
    parser.add_argument("--depth", type=int, default=CHAIN, help="that no tree exceeds")
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--count", type=int, default=13, help="of prompts")
    parser.add_argument("--max-tokens", type=int, default=64)
    args = parser.parse_args()

    shapes = {f"chain {CHAIN}": {"chain": CHAIN, "tree": 0}}
    shapes |= {f"tree {n}": {"chain": args.depth, "tree": int(n)} for n in args.trees.split(",")}
    yields: dict[str, list[int]] = {name: [] for name in shapes}
    params = {"max_tokens": args.max_tokens + CHAIN, "temperature": args.temperature, "trace": True}
    with dist_specdec.start(args.target, draft=args.draft, runtime="local", max_batch=1) as engine:
        for seed, entry in enumerate(spread(read_prompts(args.prompts, {}), args.count)):
            outputs = set()
            for name, shape in shapes.items():
                result = engine.generate(entry.request.prompt, seed=seed, **shape, **params)
                outputs.add(tuple(result.token_ids))
                emitted = 1
                for each in result.trace or []:
                    if emitted < args.max_tokens:
                        yields[name].append(
                            min(1 + each["accepted"], len(result.token_ids) - emitted)
                        )
                    emitted += 1 + each["accepted"]
            assert len(outputs) == 1, "the outputs differ"

    print("   shape  rounds  tokens a round  over the chain's")
    chain = mean(yields[f"chain {CHAIN}"])
    for name, own in yields.items():
        print(f"{name:>8}  {len(own):6}  {mean(own):14.3f}  {mean(own) / chain:16.3f}")


if __name__ == "__main__":
    main()
