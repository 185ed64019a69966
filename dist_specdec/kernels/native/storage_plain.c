// The `Storage` of the matrices that linear.c multiplies by.
#include "panels.h"
#include "storage.h"

typedef struct {
  const char *weights;
  const float *per_output;
  const uint32_t *patches;
  const int64_t *patch_starts;
  int64_t inputs, outputs, steps, format;
} Matrix;

static void stage_one(const void *matrix, const Staged *to, int64_t row, const float *x) {
  const Matrix *m = matrix;
  const Linear a = {.staged = to->data, .rows = to->rows, .inputs = m->inputs, .format = m->format};
  stage_plain_row(&a, row, x);
}

static void multiply_one(const void *matrix, int64_t panel, const Staged *x, Order order,
                         float *y) {
  const Matrix *m = matrix;
  const int64_t chunks = (m->steps + CHUNK - 1) / CHUNK;
  const Linear alone = {
      .y = y,
      .staged = x->data,
      .weights = m->weights + panel * m->steps * step_bytes(m->format),
      .per_output = m->per_output ? m->per_output + panel * PANEL : NULL,
      .patches = m->patches,
      .patch_starts = m->patch_starts ? m->patch_starts + panel * chunks : NULL,
      .rows = x->rows,
      .inputs = m->inputs,
      .outputs = PANEL,
      .steps = m->steps,
      .format = m->format,
      .order = order,
  };
  multiply(&alone, &(Part){.count = 1});
}

const Storage plain_storage = {PANEL, stage_one, multiply_one};
