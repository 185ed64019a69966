"""Time OpenVINO GenAI. Models are folders of its IR, and settings are properties of the target.

Chain "auto" drafts until the draft model's confidence falls below `assistant_confidence_threshold`.
Whether there is a draft model at all is fixed at start-up.
"""

import time
from importlib.metadata import version
from importlib.util import find_spec
from typing import Any

from wire import Channel, Reply, Request, parse_options

CONFIDENCE = 0.4  # as in OpenVINO's own sample
KV_CACHE_GB = 1


def main() -> None:
    options = parse_options(__doc__)
    channel = Channel(options)
    if find_spec("openvino_telemetry"):
        raise SystemExit("uninstall openvino-telemetry, as setup.sh does")
    import numpy as np
    import openvino
    import openvino_genai as genai

    class Stopwatch(genai.StreamerBase):
        """A streamer that notes when tokens arrive."""

        def __init__(self) -> None:
            super().__init__()
            self.times: list[float] = []

        def write(self, token_ids: Any) -> Any:
            self.times.append(time.perf_counter())
            return genai.StreamingStatus.RUNNING

        def end(self) -> None:
            pass

    scheduler = genai.SchedulerConfig()
    scheduler.cache_size = KV_CACHE_GB
    scheduler.enable_prefix_caching = False
    scheduler.max_num_batched_tokens = options.max_seq_len
    threads = {"INFERENCE_NUM_THREADS": options.threads}
    properties = threads | {"scheduler_config": scheduler}
    if options.chain:
        properties["draft_model"] = genai.draft_model(options.draft, "CPU", **threads)
    # An upper-case key in a contestant's name would be an environment variable.
    properties |= {key.upper(): value for key, value in options.settings.items()}
    pipeline = genai.LLMPipeline(options.target, "CPU", **properties)

    def generate(request: Request) -> Reply:
        config = pipeline.get_generation_config()
        config.do_sample = False
        config.max_new_tokens = request.max_tokens
        if request.chain == "auto":
            config.num_assistant_tokens = 0
            threshold = request.settings.get("assistant_confidence_threshold", CONFIDENCE)
            config.assistant_confidence_threshold = threshold
        elif request.chain:
            config.num_assistant_tokens = request.chain
        prompt = openvino.Tensor(np.array([request.prompt_token_ids], np.int64))
        stopwatch = Stopwatch()
        start = time.perf_counter()
        result = pipeline.generate(prompt, config, stopwatch)
        first, last = stopwatch.times[0], stopwatch.times[-1]
        return Reply(list(result.tokens[0]), first - start, last - first)

    channel.serve(generate, {name: version(name) for name in ("openvino-genai", "openvino")})


if __name__ == "__main__":
    main()
