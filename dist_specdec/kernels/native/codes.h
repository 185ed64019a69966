// What the products on quantized codes share: quantized.c's in floats, and integers.c's.
#pragma once
#include "summation.h"
#include "team.h"

#define VECTORS 4
#define PANEL (VECTORS * LANES)  // outputs
#define BLOCK 8                  // inputs
#define AHEAD 4096               // bytes by which prefetching leads

// BIASED8 is INT8 as integers.c reads it: code + 128, in a word for each output and four inputs.
enum { INT4, INT8, FLOAT8, BIASED8 };
#define BIAS 128
enum { FLOAT32, BFLOAT16, FLOAT16 };

typedef struct {
  const char *codes;           // [panels, blocks, block_bytes]
  const char *scales, *zeros;  // [panels, groups, PANEL]
  int64_t inputs, outputs, group, run, kind, scale_type, rounds;  // rounds: the engine is bf16
  int64_t in_integers;
} Matrix;

INLINE int64_t count_of(int64_t total, int64_t size) { return (total + size - 1) / size; }
INLINE int64_t block_bytes(int kind) { return PANEL * BLOCK / (kind == INT4 ? 2 : 1); }

INLINE void load_scales(const int vectors, Floats *to, const Matrix *m, const char *table,
                        int64_t index) {
  if (m->scale_type == BFLOAT16)
    UNROLL for (int v = 0; v < vectors; v++) to[v] = load_bf16(table + 2 * (index + v * LANES));
  else if (m->scale_type == FLOAT16)
    UNROLL for (int v = 0; v < vectors; v++) to[v] = load_float16(table + 2 * (index + v * LANES));
  else UNROLL for (int v = 0; v < vectors; v++) to[v] = load(table + 4 * (index + v * LANES));
}

typedef struct {
  Matrix matrix;
  float *y;       // [parts, rows, outputs]
  float *staged;  // each row's blocks as the tiles read them, then what is known of its runs
  const float *x;
  int64_t rows, stride;
  Order order;
} Product;

typedef Floats Totals[TILE_ROWS][VECTORS];  // one level of a tile's stack of sums

// Ends the leaf on top of the stack, in some of a tile's vectors, and opens a level for the next.
INLINE Totals *end_leaf(const int rows, const int vectors, int first, const Leaf *leaf, Totals *top) {
  for (int64_t n = leaf->additions; n; n--, top--)
    for (int r = 0; r < rows; r++)
      for (int v = 0; v < vectors; v++) top[-1][r][first + v] += top[0][r][first + v];
  for (int r = 0; r < rows; r++)
    for (int v = 0; v < vectors; v++) top[1][r][first + v] = splat(0);
  return top + 1;
}

// The rows of the next tile, out of those `left`. A last tile of one or two would be slow.
INLINE int64_t next_tile_rows(int64_t left) {
  return left == 7 || left == 8 ? 4 : lesser(TILE_ROWS, left);
}

// Copies a finished tile's parts, which are what remains on its stack, into y.
INLINE void write_tile(const Product *a, int64_t panel, int64_t row, int64_t rows, Totals *stack) {
  const int64_t outputs = a->matrix.outputs, column = panel * PANEL;
  for (int64_t part = 0; part < a->order.parts; part++)
    for (int64_t r = 0; r < rows; r++)
      memcpy(a->y + (part * a->rows + row + r) * outputs + column, stack[part][r],
             4 * lesser(PANEL, outputs - column));
}
