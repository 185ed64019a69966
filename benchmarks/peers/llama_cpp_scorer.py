"""Score passages with the library that llama-server uses. Settings go to `llama_cpp.Llama`.

Run it with the Python of setup.sh's llama.cpp environment, which has the binding.
"""

import os
import sys
from pathlib import Path

from wire import Channel, parse_options


def main() -> None:
    options = parse_options(__doc__)
    channel = Channel(options)
    os.environ["LLAMA_CPP_LIB_PATH"] = str(Path(sys.prefix, "build", "bin"))
    import llama_cpp

    settings = {
        "n_ctx": options.max_seq_len,
        "n_threads": options.threads,
        "n_threads_batch": options.threads,
        "logits_all": True,
    }
    model = llama_cpp.Llama(options.target, **settings | options.settings)

    def score(ids: list[int]) -> list[float]:
        model.reset()
        model.eval(ids[:-1])
        logprobs = model.logits_to_logprobs(model.scores[: len(ids) - 1])
        return logprobs[range(len(ids) - 1), ids[1:]].tolist()

    channel.serve_scores(score, {"llama-cpp-python": llama_cpp.__version__})


if __name__ == "__main__":
    main()
