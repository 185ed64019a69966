# gemma4-31B with its EAGLE-3 head on one GPU. KV takes the memory that the weights leave;
# `dist-specdec plan --config THIS_FILE --memory SIZE` says what fits. This has not run on a GPU.
target: google/gemma-4-31B-it
draft: RedHatAI/gemma-4-31B-it-speculator.eagle3
tp: 1
device: cuda
dtype: bfloat16
# Larger chunks would take working memory from KV, which one 80 GB GPU is short of.
max_batch_tokens: 1024
