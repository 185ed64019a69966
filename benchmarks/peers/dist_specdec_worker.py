"""Time dist_specdec through its public handle. Settings go to `dist_specdec.start`."""

import os
from importlib.metadata import version

from wire import Channel, Reply, Request, parse_options


def main() -> None:
    options = parse_options(__doc__)
    channel = Channel(options)
    tp = options.settings.get("tp", 1)
    # The ranks together get the threads that each peer has to itself.
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, options.threads // tp)))
    import dist_specdec

    settings = {
        "target": options.target,
        "draft": options.draft,
        "runtime": "local" if tp == 1 else "ray",
        "device": "cpu",
        "dtype": "bfloat16",
        "max_seq_len": options.max_seq_len,
        "prefix_cache": False,
    }
    with dist_specdec.start(**settings | options.settings) as engine:

        def generate(request: Request) -> Reply:
            result = engine.generate(
                request.prompt_token_ids,
                max_tokens=request.max_tokens,
                chain=request.chain,
                **request.settings,
            )
            rate = result.stats.decode_tokens_per_s
            decode_s = (len(result.token_ids) - 1) / rate if rate else 0.0
            return Reply(list(result.token_ids), result.stats.ttft_s, decode_s)

        channel.serve(generate, {name: version(name) for name in ("dist_specdec", "torch")})


if __name__ == "__main__":
    main()
