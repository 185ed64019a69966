// The constants and the settings of a draft tree, each as Python has it.
#pragma once
#include <stdint.h>

enum { MAX_CHAIN = 16, MAX_TREE = 63 };  // config/options.py
enum { CHOICES = 8 };  // confidence.py
enum { NO_DRAFT = -1 };  // protocol.py

// These two, and `Settings`, are kernels/tree.py's.
enum { NO_PARENT = -1, NO_MASK = -1 };
enum { BANNED = 2, IN_OUTPUT = 4 };

typedef struct {
  uint64_t stream;
  double top_p, min_p;
  float temperature, repetition_penalty, presence_penalty, frequency_penalty;
  int32_t top_k, slot, bans, mask, position, biased;
} Settings;

// A row of `SamplingKernels.best`'s result.
typedef struct {
  int32_t ids[CHOICES];
  float scores[CHOICES];
} Choices;
