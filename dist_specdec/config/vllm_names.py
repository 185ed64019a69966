"""vLLM's names for engine options, so that someone who types one is told ours."""

import re
from collections.abc import Mapping
from typing import Any

from dist_specdec.errors import ConfigError

# What to do instead. An option of ours stands in braces, to be spelt as a flag or as a key.
_OPTIONS = {
    "model": "use {target}",
    "tensor_parallel_size": "use {tp}",
    "data_parallel_size": "use {replicas}, or {attention_dp} for groups that share experts",
    "enable_expert_parallel": "use {expert_parallel}, the number of groups that the ranks form",
    "enable_eplb": "use {spare_experts}, which turns balancing on",
    "eplb_config": "use {spare_experts}, which turns balancing on",
    "num_redundant_experts": "use {spare_experts}",
    "speculative_config": "use {draft}, {method} and {chain}",
    "speculative_model": "use {draft}",
    "num_speculative_tokens": "use {chain}",
    "draft_tensor_parallel_size": "use {draft_tp}",
    "max_model_len": "use {max_seq_len}",
    "max_num_seqs": "use {max_batch}",
    "max_num_batched_tokens": "use {max_batch_tokens}",
    "gpu_memory_utilization": "use {kv_cache_memory}, a size such as 8GiB",
    "kv_cache_memory_bytes": "use {kv_cache_memory}",
    "enforce_eager": "use {no_graphs}",
    "enable_prefix_caching": "the prefix cache is on unless you set {no_prefix_cache}",
    "no_enable_prefix_caching": "use {no_prefix_cache}",
    "tokenizer": "use {tokenizer_path}",
    "tokenizer_revision": "write the tokenizer's hub id in {tokenizer_path} as ID@REVISION",
    "enable_lora": "use {adapter}, which merges one LoRA into the target",
    "lora_modules": "use {adapter}, which merges one LoRA into the target",
    "distributed_executor_backend": "use {runtime}",
    "pipeline_parallel_size": "only tensor parallelism is implemented: use {tp}",
    "enable_chunked_prefill": "leave it out: prefill is always in chunks of {max_batch_tokens}",
    "quantization": (
        "leave it out: a quantized checkpoint is recognised from its files. "
        "To quantize a plain one as it loads, use {quantize}"
    ),
    "trust_remote_code": "leave it out: a checkpoint's own code is never run",
    "enable_auto_tool_choice": "leave it out: the server always reads tool calls",
    "tool_call_parser": "leave it out: the server chooses the parser for the model",
    "reasoning_parser": "leave it out: the server chooses the parser for the model",
    "api_key": "set the environment variable DIST_SPECDEC_API_KEY",
    "uvicorn_log_level": "give `serve` a --log-level",
    "disable_uvicorn_access_log": "give `serve` --log-level warning",
    "disable_log_requests": "leave it out: users' text is never logged",
    "enable_request_id_headers": "leave it out: every response has an X-Request-Id",
    "enable_prompt_tokens_details": "leave it out: usage always has them",
    "guided_decoding_backend": "leave it out: grammars always run on llguidance",
    "structured_outputs_config": "leave it out: grammars always run on llguidance",
    "chat_template": "name a folder with the tokenizer and that template in {tokenizer_path}",
}
SHORT_FLAGS = {
    "-tp": "--tensor-parallel-size",
    "-dp": "--data-parallel-size",
    "-ep": "--enable-expert-parallel",
    "-pp": "--pipeline-parallel-size",
}
_NO_FLOAT16 = "use 'bfloat16', which also runs float16 files"
_VALUES = {
    ("method", "ngram"): "use 'suffix'",
    ("method", "draft_model"): "use 'model'",
    ("method", "deepseek_mtp"): "use 'mtp'",
    ("load_format", "dummy"): "use 'random'",
    ("load_format", "safetensors"): "use 'auto'",
    ("dtype", "half"): _NO_FLOAT16,
    ("dtype", "float16"): _NO_FLOAT16,
    ("dtype", "fp16"): _NO_FLOAT16,
    ("dtype", "float"): "use 'float32'",
    ("dtype", "fp8"): "FP8 weights are recognised from their files; for FP8 KV use kv_cache_dtype",
}


def advice(name: str) -> str | None:
    """What to do in place of this flag or key of vLLM's, in the same spelling; else None."""
    option, _, _ = name.lstrip("-").partition(".")  # vLLM sets one key of a config as NAME.KEY
    if (template := _OPTIONS.get(option.replace("-", "_"))) is None:
        return None
    if name.startswith("-"):
        return re.sub(r"{(\w+)}", lambda ours: "--" + ours[1].replace("_", "-"), template)
    return re.sub(r"{(\w+)}", r"'\1'", template)


def refuse(values: Mapping[str, Any]) -> None:
    """Raise `ConfigError` for the first option or value that is vLLM's and not ours."""
    for key, value in values.items():
        if instead := advice(key):
            raise ConfigError(f"unknown option {key!r}; {instead}")
        if isinstance(value, str) and (instead := _VALUES.get((key, value))):
            raise ConfigError(f"option {key!r} cannot be {value!r}; {instead}")
