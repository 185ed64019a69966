"""How many bf16 outputs have the same tokens and log-probabilities at several TP degrees.

    python benchmarks/every_degree.py CONFIG.yaml PROMPTS [COUNT [DEGREES]]

Every second prompt is sampled. DEGREES is `1,2` by default. One engine is loaded at a time.
"""

import sys
from pathlib import Path

import dist_specdec
from dist_specdec.client.prompts_file import read_prompts
from dist_specdec.tools.bench.sweep import spread

TOKENS = 128


def main(config: str, prompts: str, count: str = "100", degrees: str = "1,2") -> None:
    entries = spread(read_prompts(Path(prompts), {}), int(count))
    requests = [
        {"prompt": entry.request.prompt, "seed": index, "temperature": 0.8 * (index % 2)}
        for index, entry in enumerate(entries)
    ]
    params = {"max_tokens": TOKENS, "ignore_eos": True, "top_p": 0.95, "logprobs": 5}
    options = {"config": config, "dtype": "bfloat16", "prefix_cache": False}
    outputs = []  # by degree and request: each token, with its own and the likeliest's logprobs
    for tp in map(int, degrees.split(",")):
        with dist_specdec.start(tp=tp, **options) as engine:
            outputs.append([result.logprobs for result in engine.generate_many(requests, **params)])
    same = [
        len(first) == TOKENS and all(other == first for other in others)
        for first, *others in zip(*outputs, strict=True)
    ]
    for name, part in (("greedy", same[0::2]), ("sampled", same[1::2])):
        print(f"{name}: {sum(part)} of {len(part)} identical")
    sys.exit(not all(same))


if __name__ == "__main__":
    main(*sys.argv[1:])
