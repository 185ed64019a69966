// Attention over a latent cache.
//
// Each head has a lane of a vector to itself, so all the heads of a block share one read of an
// entry, and none can change another's bits. A row's keys are cut into segments by their number
// alone. Threads take segments, each with an online softmax, and a second kernel joins them.
#include <math.h>

#include "latent.h"

#define BLOCK_HEADS (TILE_VECTORS * LANES)
#define LEAST_SEGMENT (5 * KEYS_AT_ONCE)  // keys; on fewer, setting up and joining would show
#define MOST_SEGMENTS 8

const int64_t latent_segments = MOST_SEGMENTS;

typedef struct {
  Entries entries;
  // For each row and segment, and then for each block of heads: [sums | peak | total, its heads].
  float *partials;
  float *y;
  const float *queries;
  const int32_t *chosen;  // [rows, most_keys], or NULL for all keys
  int64_t most_keys, heads, rank, key_width;
  int64_t first_row, rows;  // those of the batch that `partials` is for
} AttendEntries;

INLINE int64_t keys_of(const AttendEntries *a, int64_t row) {
  return lesser(a->entries.positions[row] + 1, a->most_keys);
}

INLINE int64_t segment_length(int64_t keys) {
  return greater(LEAST_SEGMENT, rounded_up(keys, MOST_SEGMENTS * KEYS_AT_ONCE) / MOST_SEGMENTS);
}

// The lanes of the block that starts at `head`.
INLINE int64_t lanes_of(const AttendEntries *a, int64_t head) {
  return lesser(BLOCK_HEADS, rounded_up(a->heads - head, LANES));
}

INLINE float *partial_at(const AttendEntries *a, int64_t row, int64_t segment, int64_t head) {
  const int64_t number = (row - a->first_row) * MOST_SEGMENTS + segment;
  return a->partials + (number * rounded_up(a->heads, LANES) + head) * (a->rank + 2);
}

// Turns the scores [keys, lanes] into weights, and brings a partial result to their new peaks.
INLINE void weigh(float *scores, int64_t keys, float *partial, int64_t rank, int64_t lanes) {
  for (int64_t lane = 0; lane < lanes; lane += LANES) {
    float *sums = partial + lane, *peak = sums + rank * lanes, *total = peak + lanes;
    Floats highest = load(peak);
    for (int64_t k = 0; k < keys; k++) highest = maximum(highest, load(scores + k * lanes + lane));
    const Floats shrink = exponential(load(peak) - highest);
    Floats sum = load(total) * shrink;
    for (int64_t k = 0; k < keys; k++) {
      const Floats weight = exponential(load(scores + k * lanes + lane) - highest);
      store(scores + k * lanes + lane, weight);
      sum += weight;
    }
    for (int64_t d = 0; d < rank; d++) store(sums + d * lanes, load(sums + d * lanes) * shrink);
    store(peak, highest), store(total, sum);
  }
}

// The entry of a row's key with this number.
INLINE const char *key_at(const AttendEntries *a, int64_t row, int64_t key) {
  return entry_seen(&a->entries, row, a->chosen ? a->chosen[row * a->most_keys + key] : key);
}

// The partial result of the block of heads that starts at `head`, over the keys [from, to).
static void attend_segment(const AttendEntries *a, float *partial, int64_t row, int64_t head,
                           int64_t from, int64_t to) {
  const int64_t lanes = lanes_of(a, head), dim = a->key_width, stride = rounded_up(dim, LANES);
  const int64_t bytes = a->entries.item_bytes;
  _Alignas(64) float queries[dim * lanes], keys[KEYS_AT_ONCE * stride];
  _Alignas(64) float scores[KEYS_AT_ONCE * lanes];
  memset(queries, 0, sizeof queries);
  const float *by_head = a->queries + (row * a->heads + head) * dim;
  for (int64_t d = 0; d < dim; d++)
    for (int64_t h = 0; h < lesser(lanes, a->heads - head); h++)
      queries[d * lanes + h] = by_head[h * dim + d];
  memset(partial, 0, 4 * (a->rank + 2) * lanes);
  for (int64_t h = 0; h < lanes; h++) partial[a->rank * lanes + h] = -INFINITY;

  for (int64_t first = from; first < to; first += KEYS_AT_ONCE) {
    const int64_t count = lesser(KEYS_AT_ONCE, to - first);
    for (int64_t k = 0; k < count; k++) {
      const char *later = key_at(a, row, lesser(first + k + KEYS_AHEAD, to - 1));
      for (int64_t line = 0; line < dim * bytes; line += 64) __builtin_prefetch(later + line);
      widen_entries(keys + k * stride, key_at(a, row, first + k), dim, bytes);
    }
    memset(scores, 0, sizeof scores);
    add_products(scores, (Scalars){keys, stride, 1}, queries, count, dim, lanes);
    weigh(scores, count, partial, a->rank, lanes);
    add_products(partial, (Scalars){keys, 1, stride}, scores, a->rank, count, lanes);
  }
}

// Fills in `partials`. Segments are dealt to the parts in turn.
void attend_segments(const AttendEntries *a, Part *part) {
  int64_t dealt = 0;
  for (int64_t row = a->first_row; row < a->first_row + a->rows; row++) {
    const int64_t keys = keys_of(a, row), length = segment_length(keys);
    for (int64_t from = 0; from < keys; from += length)
      for (int64_t head = 0; head < a->heads; head += BLOCK_HEADS) {
        if (dealt++ % part->count != part->index) continue;
        float *partial = partial_at(a, row, from / length, head);
        attend_segment(a, partial, row, head, from, lesser(keys, from + length));
      }
  }
}

// Joins a row's segments in order, for the vector of heads that starts at `head`.
static void join_heads(const AttendEntries *a, int64_t row, int64_t head) {
  const int64_t keys = keys_of(a, row), segments = 1 + (keys - 1) / segment_length(keys);
  const int64_t block = head / BLOCK_HEADS * BLOCK_HEADS, lanes = lanes_of(a, block);
  const int64_t rank = a->rank;
  const float *partials[MOST_SEGMENTS];
  Floats highest = splat(-INFINITY), total = {0}, shrinks[MOST_SEGMENTS];
  for (int64_t s = 0; s < segments; s++) {
    partials[s] = partial_at(a, row, s, block) + head - block;
    highest = maximum(highest, load(partials[s] + rank * lanes));
  }
  for (int64_t s = 0; s < segments; s++) {
    shrinks[s] = exponential(load(partials[s] + rank * lanes) - highest);
    total = fused(shrinks[s], load(partials[s] + (rank + 1) * lanes), total);
  }
  float *y = a->y + (row * a->heads + head) * rank;
  for (int64_t d = 0; d < rank; d++) {
    Floats sum = {0};
    for (int64_t s = 0; s < segments; s++)
      sum = fused(shrinks[s], load(partials[s] + d * lanes), sum);
    sum /= total;
    for (int64_t h = 0; h < lesser(LANES, a->heads - head); h++) y[h * rank + d] = sum[h];
  }
}

// Fills in `y` from `partials`.
void join_segments(const AttendEntries *a, Part *part) {
  const int64_t vectors = rounded_up(a->heads, LANES) / LANES;
  FOR_MY_SHARE(i, a->rows * vectors, part)
    join_heads(a, a->first_row + i / vectors, i % vectors * LANES);
}
