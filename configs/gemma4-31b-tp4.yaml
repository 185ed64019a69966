# gemma4-31B with its assistant on 4 GPUs. KV takes the memory that the weights leave;
# `dist-specdec plan --config THIS_FILE --memory SIZE` says what fits. This has not run on a GPU.
target: google/gemma-4-31B-it
# Among the fastest in published figures, and the smallest: see docs/gemma4-31b.md.
draft: google/gemma-4-31B-it-assistant
tp: 4
device: cuda
dtype: bfloat16
max_batch_tokens: 2048
