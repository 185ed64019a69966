# Two CPU cores and 8 GB of memory are enough. The models are a 3.7 GB download.
target: HuggingFaceTB/SmolLM2-1.7B-Instruct
draft: HuggingFaceTB/SmolLM2-135M-Instruct
tp: 2
device: cpu
kv_cache_memory: 1GiB
