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
