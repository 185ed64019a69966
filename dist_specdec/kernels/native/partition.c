// Picking one attention group's rows out of a batch, and back: see kernels/partition.py.
#include "team.h"

typedef struct {
  int32_t *own, *rows, *places;
  const int32_t *data, *slots, *wanted;
  int64_t fields, count, capacity, slot_field, spare_slot;
} OwnRows;

// Copies the rows of wanted slots to the front of a batch of `capacity` rows. Runs on one thread.
void own_rows(const OwnRows *a, Part *part) {
  int64_t kept = 0;
  for (int64_t row = 0; row < a->count; row++) {
    const int keeps = a->wanted[a->slots[row]] && kept < a->capacity;
    a->places[row] = keeps ? kept : -1;
    if (keeps) a->rows[kept++] = row;
  }
  for (int64_t place = kept; place < a->capacity; place++) a->rows[place] = -1;
  for (int64_t field = 0; field < a->fields; field++) {
    const int32_t *from = a->data + field * a->count;
    const int32_t padding = field == a->slot_field ? a->spare_slot : 0;
    for (int64_t place = 0; place < a->capacity; place++)
      a->own[field * a->capacity + place] = place < kept ? from[a->rows[place]] : padding;
  }
}

typedef struct {
  float *y;
  const float *x;
  const int32_t *rows;
  int64_t parts, x_rows, y_rows, width;
} GatherRows;

// y = x[:, rows], with -0 for a row that is negative.
void gather_rows(const GatherRows *a, Part *part) {
  FOR_MY_SHARE(i, a->parts * a->y_rows, part) {
    const int64_t row = a->rows[i % a->y_rows];
    float *y = a->y + i * a->width;
    if (row >= 0) memcpy(y, a->x + (i / a->y_rows * a->x_rows + row) * a->width, 4 * a->width);
    else for (int64_t column = 0; column < a->width; column++) y[column] = -0.0f;
  }
}
