// The kernels that DSpark and DFlash 2 add to a block drafter. kernels/blocks.py defines each.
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
