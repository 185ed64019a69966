// The pairs of rows and experts that a rank computes, which routing.c finds for experts.c.
#pragma once
#include <stdint.h>

// The most pairs in a run. Their staged inputs stay in L2, and their sums fit on a thread's stack.
#define MOST_RUN_PAIRS 96

typedef struct {
  int32_t row;
  float weight;
} Pair;

// Pairs that are multiplied together: consecutive ones, whose expert is in one slot.
typedef struct {
  int32_t slot, first, count;
} PairRun;

typedef struct {
  Pair *pairs;  // in order of slot
  PairRun *runs;
  int32_t *run_count;
} Pairs;
