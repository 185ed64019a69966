// Kernels that compute nothing: they move rows and cached keys, and read the clock.
#include <time.h>

#include "pages.h"
#include "team.h"

typedef struct {
  int32_t *target;
  const int32_t *source, *target_rows, *source_rows;  // a list that is NULL stands for 0, 1, ...
  int64_t rows, width, target_stride, source_stride;
} CopyRows;

// Copies rows of 32-bit words. A pair with a negative row is skipped.
void copy_rows(const CopyRows *a, Part *part) {
  FOR_MY_SHARE(i, a->rows, part) {
    const int64_t to = a->target_rows ? a->target_rows[i] : i;
    const int64_t from = a->source_rows ? a->source_rows[i] : i;
    if (to >= 0 && from >= 0)
      memmove(a->target + to * a->target_stride, a->source + from * a->source_stride, 4 * a->width);
  }
}

typedef struct {
  Cache cache;  // of the group's first layer
  const int32_t *paths;
  int64_t sequences, path_width, layers;
} KeepPaths;

// Copies one head's key and value from a place in one page to a place in another.
INLINE void copy_entry(const int bytes, char *target, int64_t to, const char *source, int64_t from,
                       int64_t dim) {
  for (int64_t d = 0; d < dim; d++)
    memcpy(target + (d * PAGE + to) * bytes, source + (d * PAGE + from) * bytes, bytes);
  memcpy(target + (PAGE + to) * dim * bytes, source + (PAGE + from) * dim * bytes, dim * bytes);
}

// Moves the KV of the rows on each path from their places to their positions. No place precedes its
// position, so going down a path overwrites only what has been moved already.
void keep_paths(const KeepPaths *a, Part *part) {
  const Cache *c = &a->cache;
  // A page's layers lie end to end, so to `keys_at` they are so many more heads.
  FOR_MY_SHARE(head, a->layers * c->kv_heads, part) {
    for (int64_t i = 0; i < a->sequences * a->path_width; i++) {
      const int64_t row = a->paths[i];
      if (row < 0 || c->places[row] == c->positions[row]) continue;
      const int64_t to = c->positions[row], from = c->places[row];
      char *target = keys_at(c, c->slots[row], to, head);
      const char *source = keys_at(c, c->slots[row], from, head);
      if (c->item_bytes == 4) copy_entry(4, target, to % PAGE, source, from % PAGE, c->dim);
      else if (c->item_bytes == 2) copy_entry(2, target, to % PAGE, source, from % PAGE, c->dim);
      else copy_entry(1, target, to % PAGE, source, from % PAGE, c->dim);
    }
  }
}

typedef struct {
  int32_t *microseconds;
  const double *waited;
} ReadClock;

// The time, and the seconds spent in collectives, each in microseconds modulo 2^31.
void read_clock(const ReadClock *a, Part *part) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  a->microseconds[0] = (time.tv_sec * 1000000 + time.tv_nsec / 1000) & INT32_MAX;
  a->microseconds[1] = (int64_t)(*a->waited * 1e6) & INT32_MAX;
}
