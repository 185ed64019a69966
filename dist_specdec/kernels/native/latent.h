// What latent attention's kernels share: its paged cache, and one tile for their products.
//
// A page holds entries [PAGE, width]. Working space is on the stack, so latent.py limits widths.
#pragma once
#include "pages.h"
#include "team.h"

#define KEYS_AT_ONCE 48  // widened to fp32 together: whole tiles, and few enough to stay cached
#define KEYS_AHEAD 4     // by which prefetching leads

// One layer's cache, and the rows of a batch that use it.
typedef struct {
  char *pool;
  const int32_t *table, *positions, *places, *slots;
  const int32_t *anchors, *paths;  // NULL unless the batch branches
  int64_t path_stride, table_stride, rows, width, item_bytes;
} Entries;

INLINE int64_t rounded_up(int64_t n, int64_t unit) { return (n + unit - 1) / unit * unit; }

// The entry at a `place` of the sequence that the batch's `row` belongs to.
INLINE char *entry_at(const Entries *e, int64_t row, int64_t place) {
  const int64_t page = e->table[e->slots[row] * e->table_stride + place / PAGE];
  return e->pool + (page * PAGE + place % PAGE) * e->width * e->item_bytes;
}

// The entry that a row sees at a position: past its anchor, that is on its path.
INLINE const char *entry_seen(const Entries *e, int64_t row, int64_t position) {
  const int64_t step = e->paths ? position - e->anchors[row] - 1 : -1;
  return entry_at(e, row, step < 0 ? position : e->paths[step * e->path_stride + row]);
}

// Converts `n` values of a pool's type to fp32, and pads them with zeros to whole vectors.
void widen_entries(float *y, const char *x, int64_t n, int64_t item_bytes);

// A matrix whose values are read one at a time, so that either of its strides may be 1.
typedef struct {
  const float *values;
  int64_t row_stride, column_stride;
} Scalars;

// y[rows, width] += a[rows, depth] b[depth, width], where `width` is whole vectors.
//
// Each output is one chain of multiply-adds in the order of `depth`. So its bits depend neither on
// the outputs beside it, nor on how the depth is cut among calls.
void add_products(float *y, Scalars a, const float *b, int64_t rows, int64_t depth, int64_t width);
