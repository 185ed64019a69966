# gemma4-31B with its EAGLE-3 head on 8 GPUs. KV takes the memory that the weights leave;
# `dist-specdec plan --config THIS_FILE --memory SIZE` says what fits. This has not run on a GPU.
target: google/gemma-4-31B-it
draft: RedHatAI/gemma-4-31B-it-speculator.eagle3
tp: 8
device: cuda
dtype: bfloat16
max_batch_tokens: 2048
