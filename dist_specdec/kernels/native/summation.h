// The order of a product's sums, which config/summation.py explains and summation.py lays out.
#pragma once
#include <stdint.h>

// A leaf's inputs start where the last leaf's stop. Its sum goes on a stack, and then the top two
// sums are added, `additions` times. What remains after the last leaf are the product's parts.
typedef struct {
  int64_t stop, additions;
} Leaf;

typedef struct {
  const Leaf *leaves;
  int64_t depth, parts;  // depth: the most sums on the stack, with the one that is being made
} Order;
