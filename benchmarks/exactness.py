"""How many speculative bf16 outputs equal plain decoding, greedy and sampled.

    python benchmarks/exactness.py CONFIG.yaml PROMPTS [COUNT]

Every second prompt is sampled, and the shapes are chains of 1 to 4, `auto` and a tree of 7.
"""

import sys
from pathlib import Path

import dist_specdec
from dist_specdec.client.prompts_file import read_prompts
from dist_specdec.tools.bench.sweep import spread

TOKENS = 128
SHAPES = [*({"chain": chain} for chain in (1, 2, 3, 4, "auto")), {"chain": 4, "tree": 7}]


def main(config: str, prompts: str, count: str = "100") -> None:
    entries = spread(read_prompts(Path(prompts), {}), int(count))
    requests = [
        {"prompt": entry.request.prompt, "seed": index, "temperature": 0.8 * (index % 2)}
        for index, entry in enumerate(entries)
    ]
    params = {"max_tokens": TOKENS, "ignore_eos": True, "top_p": 0.95}
    with dist_specdec.start(config=config, dtype="bfloat16", prefix_cache=False) as engine:
        plain = engine.generate_many(requests, chain=0, **params)
        drafted = engine.generate_many(
            [request | SHAPES[n // 2 % len(SHAPES)] for n, request in enumerate(requests)],
            **params,
        )
    same = [
        len(ours.token_ids) == TOKENS and ours.token_ids == theirs.token_ids
        for ours, theirs in zip(drafted, plain, strict=True)
    ]
    for name, part in (("greedy", same[0::2]), ("sampled", same[1::2])):
        print(f"{name}: {sum(part)} of {len(part)} identical")
    sys.exit(not all(same))


if __name__ == "__main__":
    main(*sys.argv[1:])
