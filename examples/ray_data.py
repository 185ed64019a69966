"""Batch generation with Ray Data, from Parquet to Parquet.

    python examples/ray_data.py engine.yaml /shared/prompts /shared/answers --engines 2

Run it on a node of a Ray cluster. Each row needs a `prompt`, which is a text or a chat, and gains
`generated_text`, `generated_finish_reason` and `generated_error`.
"""

import argparse
from pathlib import Path

import pyarrow as pa
import ray
import yaml

import dist_specdec

BATCH_ROWS = 256  # that an engine gets at a time: several times max_batch, to keep it full


class Generate:
    """A Ray Data actor that owns an engine, which ends with it."""

    def __init__(self, options: dict, params: dict) -> None:
        self.engine = dist_specdec.start(**options)
        self.params = params

    def __call__(self, batch: pa.Table) -> pa.Table:
        # A bad row raises nothing, and comes back with its `error`.
        results = self.engine.generate_many(batch["prompt"].to_pylist(), **self.params)
        if failure := self.engine.status().error:  # no row's fault, and all later ones would fail
            raise dist_specdec.EngineError(failure)
        for field in ("text", "finish_reason", "error"):
            column = f"generated_{field}"
            if column in batch.column_names:  # the input is an earlier run's output
                batch = batch.drop_columns(column)
            # With a type, since a batch without errors must have the schema of one with some.
            values = pa.array([getattr(result, field) for result in results], pa.string())
            batch = batch.append_column(column, values)
        return batch


def main() -> None:
    parser = argparse.ArgumentParser(description="Generate an answer to each row's `prompt`.")
    parser.add_argument("config", type=Path, help="a YAML file of engine options")
    parser.add_argument("source", help="a Parquet file or folder that every node can read")
    parser.add_argument("destination", help="a folder that every node can write to")
    parser.add_argument("--engines", type=int, default=1)
    parser.add_argument("--max-tokens", type=int, default=256)
    arguments = parser.parse_args()
    options = yaml.safe_load(arguments.config.read_text())  # here, since other nodes may lack it

    ray.init("auto")
    # Engines reserve their ranks' CPUs and GPUs themselves, unknown to Ray Data, and may take the
    # cluster's last. So reading, which needs a CPU, ends first, and the other stages reserve none.
    prompts = ray.data.read_parquet(arguments.source)
    prompts = prompts.repartition(target_num_rows_per_block=BATCH_ROWS).materialize()
    answers = prompts.map_batches(
        Generate,
        fn_constructor_args=(options, {"max_tokens": arguments.max_tokens}),
        compute=ray.data.ActorPoolStrategy(size=arguments.engines),
        num_cpus=0,
        batch_size=BATCH_ROWS,
        batch_format="pyarrow",
    )
    answers.write_parquet(
        arguments.destination, ray_remote_args={"num_cpus": 0}, concurrency=arguments.engines
    )


if __name__ == "__main__":
    main()
