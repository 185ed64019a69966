# gemma4-31B with its EAGLE-3 head on 2 GPUs of 80 GB. Weights take about 33 GB of each.
# For smaller GPUs, lower kv_cache_memory. This has not run on a GPU yet.
target: google/gemma-4-31B-it
draft: RedHatAI/gemma-4-31B-it-speculator.eagle3
tp: 2
device: cuda
dtype: bfloat16
kv_cache_memory: 32GiB
