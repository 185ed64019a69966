"""Time transformers' assisted generation. Settings go to the draft's generation config.

Chain "auto" is the library's default, which drafts until the draft model loses confidence.
"""

import copy
import os
import time
from importlib.metadata import version
from typing import Any

from wire import Channel, Reply, Request, parse_options


class Stopwatch:
    """A streamer that notes when it is called: once for the prompt, then once a step."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, token_ids: Any) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def main() -> None:
    options = parse_options(__doc__)
    channel = Channel(options)
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    import torch
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(options.threads)
    target = AutoModelForCausalLM.from_pretrained(options.target, dtype=torch.bfloat16)
    draft = AutoModelForCausalLM.from_pretrained(options.draft, dtype=torch.bfloat16)
    # Mapped weights miss out on huge pages.
    for parameter in (*target.parameters(), *draft.parameters()):
        parameter.data = parameter.data.clone()
    defaults = draft.generation_config

    def generate(request: Request) -> Reply:
        prompt, chain = request.prompt_token_ids, request.chain
        draft.generation_config = copy.deepcopy(defaults)
        if chain != "auto":
            draft.generation_config.update(
                num_assistant_tokens=chain,
                num_assistant_tokens_schedule="constant",
                assistant_confidence_threshold=0.0,
            )
        draft.generation_config.update(**options.settings)
        stopwatch = Stopwatch()
        start = time.perf_counter()
        with torch.inference_mode():
            inputs = torch.tensor([prompt])
            output = target.generate(
                inputs,
                attention_mask=torch.ones_like(inputs),
                max_new_tokens=request.max_tokens,
                do_sample=False,
                assistant_model=draft if chain else None,
                streamer=stopwatch,
            )
        # The assisted prefill verifies a chain too, so the first step may bring several tokens.
        # They count as decoded in no time, which errs in the peer's favour.
        first, last = stopwatch.times[1], stopwatch.times[-1]
        return Reply(output[0, len(prompt) :].tolist(), first - start, last - first)

    channel.serve(generate, {name: version(name) for name in ("transformers", "torch")})


if __name__ == "__main__":
    main()
