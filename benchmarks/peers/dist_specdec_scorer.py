"""Score passages with dist_specdec's target, on one CPU rank. Settings are engine options.

The handle gives no log-probabilities for a prompt, so this runs the model's pass itself.
"""

from importlib.metadata import version
from types import SimpleNamespace

import torch
from wire import Channel, parse_options

from dist_specdec.checkpoint.weights import Weights
from dist_specdec.client.starting import plan_for
from dist_specdec.config.caches import page_shape, pages_for
from dist_specdec.config.options import load_options
from dist_specdec.kernels.batch import Batch
from dist_specdec.kernels.interface import PagedKv
from dist_specdec.kernels.selection import choose_kernels
from dist_specdec.layers.shard import Shard
from dist_specdec.models.registry import FAMILIES
from dist_specdec.parallel.group import Group


@torch.inference_mode()
def main() -> None:
    options = parse_options(__doc__)
    channel = Channel(options)
    torch.set_num_threads(options.threads)
    settings = {"target": options.target, "device": "cpu", "dtype": "bfloat16"}
    plan = plan_for(load_options(None, settings | options.settings))
    shape, cpu = plan.target.shape, torch.device("cpu")
    kernels = choose_kernels(plan.options, shape, cpu, getattr(torch, plan.dtype))
    shard = Shard(kernels, Group(), Weights(plan.target, cpu, lambda _: None))
    model = FAMILIES[shape.architecture].model_class()(shard, shape)

    def score(ids: list[int]) -> list[float]:
        pages = pages_for(len(ids))
        table = torch.arange(pages, dtype=torch.int32)[None]
        pools = (
            torch.zeros(pages, *page_shape(layer, 0, 1), dtype=kernels.dtype)
            for layer in shape.layers
        )
        cache = SimpleNamespace(layers=[PagedKv(pool, table) for pool in pools])
        [hidden] = model.forward(cache, (), Batch.of_runs([(0, 0, ids[:-1])], cpu))
        logprobs = model.vocabulary.logits(hidden).log_softmax(1)
        return logprobs[range(len(ids) - 1), ids[1:]].tolist()

    channel.serve_scores(score, {"dist_specdec": version("dist_specdec")})


if __name__ == "__main__":
    main()
