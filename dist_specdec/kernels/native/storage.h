// A packed matrix of any storage, as experts.c sees it: something to multiply a panel at a time.
//
// storage_plain.c and storage_codes.c hand such work to the kernels of dense products, so a pair
// has the very bits that its row would have there. A `matrix` is the `fields` of a packed one.
#pragma once
#include "summation.h"
#include "team.h"

// Rows that are multiplied together, in the layout that their storage's tiles read.
typedef struct {
  float *data;
  int64_t rows, stride;  // stride: the floats that there are for each row
} Staged;

typedef struct {
  int64_t panel;  // outputs
  // Makes `x` row `row` of the staged ones.
  void (*stage)(const void *matrix, const Staged *to, int64_t row, const float *x);
  // y[parts, rows, panel] = the staged rows times one of the matrix's panels.
  void (*multiply)(const void *matrix, int64_t panel, const Staged *x, Order order, float *y);
} Storage;

OURS extern const Storage plain_storage, codes_storage;
