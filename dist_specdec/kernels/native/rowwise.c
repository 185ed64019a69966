// Kernels that treat each row on its own: norms, sums and activations.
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

// y = max(x, 0), squared if `constant` is not 0. A NaN stays one.
void relu(const Rows *a, Part *part) {
  const int squared = a->constant != 0;
  FOR_EACH_VECTOR(a, part) {
    Floats y = maximum(splat(0), load_up_to(a->x + i, left));
    if (squared) y *= y;
    store_up_to(a->y + i, y, left);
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
