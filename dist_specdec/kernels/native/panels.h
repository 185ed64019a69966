// The layout of packed weights; packing.py explains it.
#pragma once
#include "summation.h"
#include "team.h"

#define PANEL (LANES * TILE_VECTORS)  // outputs
#define CHUNK 64                      // steps kept in L1 while every row passes over them
#define GROUP (4 / TILE_VECTORS)      // steps that compressed formats store together
#define GROUP_VALUES (2 * GROUP * PANEL)  // the bf16 weights in such a group

enum { FLOAT32, BFLOAT16, FLOAT8, BFLOAT12 };

INLINE int64_t step_bytes(int format) {
  return PANEL * (format == FLOAT8 ? 2 : format == BFLOAT12 ? 3 : 4);
}

// The arguments of linear.c's products.
typedef struct {
  float *y;       // [parts, rows, outputs]
  float *staged;  // scratch for x, as [chunks, rows, CHUNK] steps
  const float *x;
  const char *weights;
  const float *per_output;  // FLOAT8's scales or BFLOAT12's exponent floors
  const uint32_t *patches;
  const int64_t *patch_starts;
  int64_t rows, inputs, outputs, steps, format;
  Order order;
} Linear;

OURS void stage_plain_row(const Linear *a, int64_t row, const float *whole);
OURS void multiply(const Linear *a, Part *part);

// BFLOAT12 keeps a bf16's low byte as it is. Its high byte, the sign and seven bits of exponent, is
// kept as s0000eee above its output's floor. So four vectors of bf16 are stored as three: two of
// low bytes, and one with both high bytes' bits, as sSEEEeee.
typedef uint8_t Bytes __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
#define HIGH_BITS 0x87

// The low or the high bytes of two vectors of bf16, in the order that `join_bytes` undoes.
INLINE Bytes low_bytes(Words a, Words b) {
  return (Bytes)SIMD(packus_epi16)((Raw)(a & 0x00FF00FF), (Raw)(b & 0x00FF00FF));
}
INLINE Bytes high_bytes(Words a, Words b) { return low_bytes(a >> 8, b >> 8); }

INLINE void join_bytes(Floats out[2], Bytes low, Bytes high) {
  out[0] = (Floats)SIMD(unpacklo_epi8)((Raw)low, (Raw)high);
  out[1] = (Floats)SIMD(unpackhi_epi8)((Raw)low, (Raw)high);
}

INLINE Bytes fold_high_bytes(Bytes first, Bytes second) {
  return (first & HIGH_BITS) | (second & 0x80) >> 1 | (second & 0x07) << 3;
}

// The first or the second of the high bytes that were folded together.
INLINE Bytes unfold_high_bytes(Bytes folded, int second) {
  if (!second) return folded & HIGH_BITS;
  const uint64_t positive = 0x0706050403020100, negative = 0x8786858483828180;
  Raw table;
  UNROLL for (int i = 0; i < LANES / 2; i++) table[i] = i % 2 ? negative : positive;
  return (Bytes)SIMD(shuffle_epi8)(table, (Raw)((Words)folded >> 3 & 0x0F0F0F0F));
}
