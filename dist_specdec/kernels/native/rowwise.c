// Kernels that treat each row on its own: norms, sums, activations, and the sampler's.
#include <math.h>

#include "team.h"

typedef struct {
  float *y;
  const float *x, *other;
  int64_t rows, width;  // of y
  double constant;
} Rows;

// Runs the statement for each vector of this thread's rows; `left` values remain from `i` on.
#define FOR_EACH_VECTOR(a, part)     \
  FOR_MY_SHARE(row, (a)->rows, part) \
  for (int64_t i = row * (a)->width, left = (a)->width; left > 0; i += LANES, left -= LANES)

// RMSNorm, with `other` as its weight and `constant` as its epsilon.
void rms_norm(const Rows *a, Part *part) {
  FOR_MY_SHARE(row, a->rows, part)
    normalise(a->y + row * a->width, a->x + row * a->width, a->other, a->width, a->constant);
}

// y = (x + other) x constant.
void add(const Rows *a, Part *part) {
  const float scale = a->constant;
  FOR_EACH_VECTOR(a, part) {
    Floats sum = load_up_to(a->x + i, left) + load_up_to(a->other + i, left);
    store_up_to(a->y + i, sum * scale, left);
  }
}

// As `add`, where `other` is one row that is added to all.
void add_row(const Rows *a, Part *part) {
  const float scale = a->constant;
  FOR_EACH_VECTOR(a, part) {
    Floats sum = load_up_to(a->x + i, left) + load_up_to(a->other + a->width - left, left);
    store_up_to(a->y + i, sum * scale, left);
  }
}

// y = activation(gate) x up, where a row of x is gate | up.
// Both activations are x sigmoid(z): z = x for SiLU, and twice the argument of tanh for GELU.
void gated(const Rows *a, Part *part) {
  const int gelu = a->constant != 0;
  FOR_EACH_VECTOR(a, part) {
    const float *gates = a->x + row * a->width + i;
    Floats x = load_up_to(gates, left), up = load_up_to(gates + a->width, left);
    Floats z = x;
    if (gelu) z = 1.5957691216f * (x + 0.044715f * x * x * x);
    store_up_to(a->y + i, x / (1 + exponential(-z)) * up, left);
  }
}

// y = cap x tanh(x / cap).
void soft_cap(const Rows *a, Part *part) {
  const float cap = a->constant;
  FOR_EACH_VECTOR(a, part) {
    Floats grown = exponential(load_up_to(a->x + i, left) * (2 / cap));
    store_up_to(a->y + i, (grown - 1) / (grown + 1) * cap, left);
  }
}

typedef struct {
  float *y;
  const float *x;
  int64_t rows, width, y_stride, column;
} Place;

// Copies x into y from `column` on: one piece of a concatenation.
void place(const Place *a, Part *part) {
  FOR_MY_SHARE(row, a->rows, part)
    memcpy(a->y + row * a->y_stride + a->column, a->x + row * a->width, 4 * a->width);
}

typedef struct {
  int64_t *keys;
  const float *scores;
  const int64_t *ids;
  int64_t rows, width;
} Best;

// Each row's argmax, as an int64 key of its score and id. Ties go to the lowest id.
void best(const Best *a, Part *part) {
  FOR_MY_SHARE(row, a->rows, part) {
    const float *scores = a->scores + row * a->width;
    Floats peaks = splat(-INFINITY);
    Ints columns = {0};
    int64_t i = 0, column = 0;
    for (; i + LANES <= a->width; i += LANES) {
      Ints better = load(scores + i) > peaks;
      columns = (better & (lane_numbers() + (int32_t)i)) | (~better & columns);
      peaks = maximum(load(scores + i), peaks);
    }
    float peak = -INFINITY;
    for (int lane = 0; lane < LANES; lane++)
      if (peaks[lane] > peak || (peaks[lane] == peak && columns[lane] < column))
        peak = peaks[lane], column = columns[lane];
    for (; i < a->width; i++)
      if (scores[i] > peak) peak = scores[i], column = i;
    int32_t bits;  // as `sort_keys` in interface.py
    peak += 0.0f;
    memcpy(&bits, &peak, 4);
    bits ^= (bits >> 31) & 0x7FFFFFFF;
    a->keys[row] = (uint64_t)bits << 32 | (0xFFFFFFFF - a->ids[column]);
  }
}

typedef struct {
  float *noise;
  const int64_t *ids;
  int64_t count;
  uint64_t stream;
} Gumbel;

// log(x) = n log(2) + 2 atanh((m - 1) / (m + 1)), where x = 2^n m and m is near 1. Unlike libm's,
// this vectorises. It is good to 1e-13.
INLINE double logarithm(double x) {
  int64_t bits;
  memcpy(&bits, &x, 8);
  const int64_t n = (bits - 0x3FE6A09E667F3BCD) >> 52;
  bits -= (uint64_t)n << 52;
  memcpy(&x, &bits, 8);
  const double s = (x - 1) / (x + 1);
  double series = 0;
  UNROLL for (int k = 15; k > 0; k -= 2) series = fma(series, s * s, 2.0 / k);
  return fma(n, M_LN2, s * series);
}

// Gumbel noise for each id, from output id + 1 of SplitMix64 seeded with `stream`.
void gumbel(const Gumbel *a, Part *part) {
  FOR_MY_SHARE(i, a->count, part) {
    uint64_t z = a->stream + (a->ids[i] + 1) * 0x9E3779B97F4A7C15;
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9;
    z = (z ^ z >> 27) * 0x94D049BB133111EB;
    a->noise[i] = -logarithm(-logarithm(((int64_t)((z ^ z >> 31) >> 12) + 0.5) * 0x1p-52));
  }
}

typedef struct {
  float *sums;  // one a part, so that the reads cannot be optimised away
  const float *x;
  int64_t count;
} Read;

// Reads x and does no more, for measuring the memory's bandwidth.
void read_all(const Read *a, Part *part) {
  Words seen = {0};
  FOR_MY_SHARE(line, a->count / 16, part) {
    __builtin_prefetch(a->x + 16 * line + 1024, 0, 0);
    seen |= (Words)load(a->x + 16 * line);
  }
  a->sums[part->index] = lane_sum((Floats)seen);
}
