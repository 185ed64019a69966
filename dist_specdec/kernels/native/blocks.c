// What DSpark, DFlash 2 and centroid heads add to a drafter. kernels/blocks.py defines each kernel.
#include <math.h>

#include "keys.h"
#include "team.h"

#define NO_KEY INT64_MIN

typedef struct {
  float *y;
  const float *x, *base, *changes;
  const int32_t *positions, *anchors;
  int64_t rows, width, lags, groups, changes_stride;
} Convolve;

void convolve(const Convolve *a, Part *part) {
  const int64_t width = a->width, group_width = width / a->groups;
  FOR_MY_SHARE(row, a->rows, part) {
    float *restrict y = a->y + row * width;
    memset(y, 0, sizeof(float) * width);
    const int64_t lags = lesser(a->lags, a->positions[row] - a->anchors[row] + 1);
    for (int64_t lag = 0; lag < lags; lag++) {
      const float *x = a->x + (row - lag) * width, *base = a->base + lag * width;
      for (int64_t group = 0; group < a->groups; group++) {
        const float change = a->changes[row * a->changes_stride + lag * a->groups + group];
        for (int64_t i = group * group_width; i < (group + 1) * group_width; i++)
          y[i] += (base[i] + change) * x[i];
      }
    }
  }
}

typedef struct {
  float *y;
  const float *gate, *x, *other;  // `other` may be NULL
  int64_t count;
} Blend;

void blend(const Blend *a, Part *part) {
  FOR_MY_SHARE(vector, (a->count + LANES - 1) / LANES, part) {
    const int64_t i = vector * LANES, left = a->count - i;
    const Floats share = 1 / (1 + exponential(-load_up_to(a->gate + i, left)));
    const Floats other = a->other ? load_up_to(a->other + i, left) : splat(0);
    store_up_to(a->y + i, share * load_up_to(a->x + i, left) + (1 - share) * other, left);
  }
}

typedef struct {
  int64_t *keys;
  const float *logits;
  int64_t rows, width, first, count;
} TopKeys;

void top_keys(const TopKeys *a, Part *part) {
  FOR_MY_SHARE(row, a->rows, part) {
    const Leaders leaders = {a->keys + row * a->count, a->count};
    const float *logits = a->logits + row * a->width;
    start_leaders(leaders, NO_KEY);
    for (int64_t start = 0; start < a->width; start += LANES) {
      // Once every place is taken, few vectors have a logit that can win one.
      const Floats vector = load_up_to(logits + start, a->width - start);
      if (start >= a->count && !any_lane(vector > score_to_beat(leaders))) continue;
      for (int64_t i = start; i < lesser(start + LANES, a->width); i++)
        offer(leaders, sort_key(isnan(logits[i]) ? -INFINITY : logits[i], a->first + i));
    }
  }
}

typedef struct {
  int64_t *merged;
  const int64_t *keys;
  int64_t lists, rows, count;
} MergeKeys;

void merge_keys(const MergeKeys *a, Part *part) {
  FOR_MY_SHARE(row, a->rows, part) {
    const Leaders leaders = {a->merged + row * a->count, a->count};
    start_leaders(leaders, NO_KEY);
    for (int64_t list = 0; list < a->lists; list++)
      for (int64_t place = 0; place < a->count; place++)
        offer(leaders, a->keys[(list * a->rows + row) * a->count + place]);
  }
}

typedef struct {
  float *logits;
  const int64_t *keys;
  const float *states;
  const int32_t *source_rows, *previous;
  const void *predecessors, *successors;
  int64_t vocab, rank, entry_bytes;  // of the codebooks, whose entries are bf16 or fp32
  int64_t rows, width, first, count;
} Rescore;

INLINE float entry(const Rescore *a, const void *codebook, int64_t token, int64_t i) {
  const int64_t at = token * a->rank + i;
  if (a->entry_bytes == sizeof(Bf16)) return from_bf16(((const Bf16 *)codebook)[at]);
  return ((const float *)codebook)[at];
}

// How well a candidate follows the previous token, in a row with this state.
static float fit(const Rescore *a, int64_t previous, const float *state, int64_t candidate) {
  if (previous < 0 || previous >= a->vocab || candidate >= a->vocab) return 0;
  float sum = 0;
  for (int64_t i = 0; i < a->rank; i++)
    sum += entry(a, a->predecessors, previous, i) * state[i] * entry(a, a->successors, candidate, i);
  return sum;
}

void rescore(const Rescore *a, Part *part) {
  FOR_MY_SHARE(row, a->rows, part) {
    const int64_t source = a->source_rows[row];
    const float *state = a->states + source * a->rank;
    float *logits = a->logits + row * a->width;
    for (int64_t column = 0; column < a->width; column++) logits[column] = -INFINITY;
    for (int64_t place = 0; place < a->count; place++) {
      const int64_t key = a->keys[source * a->count + place];
      const int64_t candidate = key_index(key), column = candidate - a->first;
      if (column >= 0 && column < a->width)
        logits[column] = key_score(key) + fit(a, a->previous[row], state, candidate);
    }
  }
}

typedef struct {
  float *logits;
  const float *x;
  const int64_t *clusters;
  const int32_t *members;
  const char *head;
  int64_t rows, count, size, tokens, width, entry_bytes, first;
} ScoreClusters;

// The product of x with one token's row of the head, whose entries are bf16 or fp32.
INLINE float token_score(const ScoreClusters *a, const float *x, const void *weights) {
  const int narrow = a->entry_bytes == sizeof(Bf16);
  const Bf16 *halves = weights;
  const float *floats = weights;
  Floats sums = {0};
  int64_t i = 0;
  for (; i + LANES <= a->width; i += LANES)
    sums = fused(narrow ? load_bf16(halves + i) : load(floats + i), load(x + i), sums);
  float sum = lane_sum(sums);
  for (; i < a->width; i++) sum += (narrow ? from_bf16(halves[i]) : floats[i]) * x[i];
  return sum;
}

// A piece is a run of one row's columns. It is filled with -inf, and then its tokens are scored.
void score_clusters(const ScoreClusters *a, Part *part) {
  enum { PIECES = 4, AHEAD = 4, LINE = 64 };  // the rows lie far apart, so each is fetched early
  const int64_t row_bytes = a->width * a->entry_bytes;
  FOR_MY_SHARE(piece, a->rows * PIECES, part) {
    const int64_t row = piece / PIECES;
    const int64_t start = a->tokens * (piece % PIECES) / PIECES;
    const int64_t stop = a->tokens * (piece % PIECES + 1) / PIECES;
    float *logits = a->logits + row * a->tokens;
    for (int64_t column = start; column < stop; column++) logits[column] = -INFINITY;
    for (int64_t place = 0; place < a->count; place++) {
      const int32_t *members = a->members + key_index(a->clusters[row * a->count + place]) * a->size;
      for (int64_t i = -AHEAD; i < a->size; i++) {
        const int64_t coming = i + AHEAD < a->size ? members[i + AHEAD] - a->first : -1;
        if (coming >= start && coming < stop)
          for (int64_t byte = 0; byte < row_bytes; byte += LINE)
            __builtin_prefetch(a->head + coming * row_bytes + byte);
        const int64_t column = i >= 0 ? members[i] - a->first : -1;
        if (column >= start && column < stop)
          logits[column] = token_score(a, a->x + row * a->width, a->head + column * row_bytes);
      }
    }
  }
}
