// The `Storage` of the matrices that quantized.c and integers.c multiply by.
#include "codes.h"
#include "storage.h"

typedef void Kernel(const Product *, Part *);
OURS Kernel stage_for_codes, multiply_codes;
#if LANES == 8
OURS Kernel stage_integers, multiply_integers;
#else  // no matrix is `in_integers`
static Kernel *const stage_integers = NULL, *const multiply_integers = NULL;
#endif

static void stage_one(const void *matrix, const Staged *to, int64_t row, const float *x) {
  const Matrix *m = matrix;
  const Product a = {.matrix = *m, .staged = to->data + row * to->stride, .x = x, .rows = 1};
  (m->in_integers ? stage_integers : stage_for_codes)(&a, &(Part){.count = 1});
}

static void multiply_one(const void *matrix, int64_t panel, const Staged *x, Order order,
                         float *y) {
  Matrix m = *(const Matrix *)matrix;
  const int64_t groups = count_of(m.inputs, m.group);
  const int64_t scale_bytes = groups * PANEL * (m.scale_type == FLOAT32 ? 4 : 2);
  m.codes += panel * count_of(m.inputs, BLOCK) * block_bytes(m.kind);
  m.scales += panel * scale_bytes;
  if (m.zeros) m.zeros += panel * scale_bytes;
  m.outputs = PANEL;
  const Product alone = {
      .matrix = m, .y = y, .staged = x->data, .rows = x->rows, .stride = x->stride, .order = order};
  (m.in_integers ? multiply_integers : multiply_codes)(&alone, &(Part){.count = 1});
}

const Storage codes_storage = {PANEL, stage_one, multiply_one};
