// One layer's paged KV cache, and the rows of a batch that use it.
//
// For each KV head a page holds keys [dim, PAGE], then values [PAGE, dim].
#pragma once
#include "vector.h"

#define PAGE 16

typedef struct {
  char *pool;
  const int32_t *table, *positions, *places, *slots;
  int64_t table_stride, rows, heads, kv_heads, dim, item_bytes;
} Cache;

// The start of one head's part of the page that holds a sequence's `place`.
INLINE char *keys_at(const Cache *c, int64_t slot, int64_t place, int64_t head) {
  int64_t page = c->table[slot * c->table_stride + place / PAGE];
  return c->pool + (page * c->kv_heads + head) * 2 * PAGE * c->dim * c->item_bytes;
}

// These two convert to and from a pool's type: fp32, bf16 or e4m3, known by its `bytes`.
INLINE void write_entries(char *to, int64_t stride, const float *x, int64_t dim, int64_t bytes) {
  if (bytes == 4) for (int64_t i = 0; i < dim; i++) ((float *)to)[i * stride] = x[i];
  else if (bytes == 2) for (int64_t i = 0; i < dim; i++) ((Bf16 *)to)[i * stride] = to_bf16(x[i]);
  else for (int64_t i = 0; i < dim; i++) to[i * stride] = to_float8(x[i]);
}

INLINE Floats load_entries(const int bytes, const char *p) {
  if (bytes == 1) return load_small_float8(p) * FLOAT8_SHRINK;
  return bytes == 4 ? load(p) : load_bf16(p);
}
