// Grouped products, in which each pair of a row and an expert has that expert's matrix.
//
// A call finds its pairs and its matrices in tables when it runs. So a recorded one follows the
// routing, and sees a slot that has been filled again. It reads no slot that has no pair.
#include "pairs.h"
#include "storage.h"

#define READ_COST 4  // reading a matrix takes about as long as multiplying so many rows by it
// Doubles near this one lie `STEP` apart: see kernels/experts.py. Adding it rounds a term.
#define ROUNDER 0x1.8p22

typedef float HalfFloats __attribute__((vector_size(2 * LANES), aligned(4), may_alias));
typedef double Doubles __attribute__((vector_size(4 * LANES), aligned(8), may_alias));

typedef struct {
  Pairs found;
  const int64_t *matrices;  // [slots, fields]
  int64_t fields, coded, inputs, outputs;
  float *staged;  // scratch: [pairs, stride]
  int64_t stride;
  Order order;
  const float *x;
  int64_t x_by_pair;  // whether x has a row for each pair, rather than the rows of the batch
  void *y;            // floats [pairs, outputs], or for `accumulate_pairs` doubles [rows, outputs]
} Grouped;

#define FOR_EACH_RUN(run, a) \
  for (const PairRun *run = (a)->found.runs; run < (a)->found.runs + *(a)->found.run_count; run++)

static const Storage *storage_of(const Grouped *a) {
  return a->coded ? &codes_storage : &plain_storage;
}
static const void *matrix_of(const Grouped *a, const PairRun *run) {
  return a->matrices + run->slot * a->fields;
}
static Staged staged_of(const Grouped *a, const PairRun *run) {
  return (Staged){a->staged + run->first * a->stride, run->count, a->stride};
}
static int64_t divide_up(int64_t total, int64_t size) { return (total + size - 1) / size; }

// A grouped product's first call: stages each run's inputs. Parts share the runs.
void stage_pairs(const Grouped *a, Part *part) {
  FOR_MY_SHARE(index, *a->found.run_count, part) {
    const PairRun *run = a->found.runs + index;
    const Staged staged = staged_of(a, run);
    for (int64_t i = 0; i < run->count; i++) {
      const int64_t row = a->x_by_pair ? run->first + i : a->found.pairs[run->first + i].row;
      storage_of(a)->stage(matrix_of(a, run), &staged, i, a->x + row * a->inputs);
    }
  }
}

// Writes the outputs of a run's pairs, for its matrix's panels `first` to `end`.
static void multiply_run(const Grouped *a, const PairRun *run, int64_t first, int64_t end) {
  const Storage *storage = storage_of(a);
  const Staged staged = staged_of(a, run);
  _Alignas(64) float products[run->count][storage->panel];
  for (int64_t panel = first; panel < end; panel++) {
    const int64_t column = panel * storage->panel;
    storage->multiply(matrix_of(a, run), panel, &staged, a->order, products[0]);
    for (int64_t i = 0; i < run->count; i++)
      memcpy((float *)a->y + (run->first + i) * a->outputs + column, products[i],
             4 * lesser(storage->panel, a->outputs - column));
  }
}

// y = each pair's staged row times its matrix.
// All runs' panels lie in a line, each as long as it costs. A part takes those that start in its
// share of the line, and so reads whole stretches of matrices, as it would of a dense one.
void multiply_pairs(const Grouped *a, Part *part) {
  const int64_t panels = divide_up(a->outputs, storage_of(a)->panel);
  int64_t length = 0, start = 0;
  FOR_EACH_RUN(run, a) length += panels * (READ_COST + run->count);
  const int64_t from = length * part->index / part->count;
  const int64_t to = length * (part->index + 1) / part->count;
  FOR_EACH_RUN(run, a) {
    const int64_t cost = READ_COST + run->count;
    if (start >= to) return;
    multiply_run(a, run, divide_up(greater(0, from - start), cost),
                 lesser(panels, divide_up(to - start, cost)));
    start += panels * cost;
  }
}

// Adds one pair's terms to `width` sums. Its leaves' products lie `stride` floats apart, and may be
// read up to a whole vector.
INLINE void add_terms(double *sums, int64_t width, float weight, const float *products,
                      int64_t leaves, int64_t stride) {
  for (int64_t i = 0; i < width; i += LANES / 2) {
    Doubles total = {0};
    for (int64_t leaf = 0; leaf < leaves; leaf++) {
      const HalfFloats weighted = *(const HalfFloats *)(products + leaf * stride + i) * weight;
      total += ((Doubles)SIMD(cvtps_pd)(weighted) + ROUNDER) - ROUNDER;
    }
    if (width - i >= LANES / 2) *(Doubles *)(sums + i) += total;
    else for (int64_t lane = 0; lane < width - i; lane++) sums[i + lane] += total[lane];
  }
}

// y += each pair's terms, one for each part of its product.
// Parts share the panels, and each takes all runs. So no two add to one sum.
void accumulate_pairs(const Grouped *a, Part *part) {
  const Storage *storage = storage_of(a);
  FOR_EACH_RUN(run, a) {
    const Staged staged = staged_of(a, run);
    _Alignas(64) float products[a->order.parts][run->count][storage->panel];
    FOR_MY_SHARE(panel, divide_up(a->outputs, storage->panel), part) {
      const int64_t column = panel * storage->panel;
      storage->multiply(matrix_of(a, run), panel, &staged, a->order, products[0][0]);
      for (int64_t i = 0; i < run->count; i++) {
        const Pair pair = a->found.pairs[run->first + i];
        add_terms((double *)a->y + pair.row * a->outputs + column,
                  lesser(storage->panel, a->outputs - column), pair.weight, products[0][i],
                  a->order.parts, run->count * storage->panel);
      }
    }
  }
}

typedef struct {
  double *sums;
  float *y;  // for `round_sums`
  int64_t rows, width;
} Sums;

void clear_sums(const Sums *a, Part *part) {
  FOR_MY_SHARE(row, a->rows, part) memset(a->sums + row * a->width, 0, 8 * a->width);
}

// y = the sums, rounded to floats.
void round_sums(const Sums *a, Part *part) {
  FOR_MY_SHARE(row, a->rows, part)
    for (int64_t i = row * a->width, end = i + a->width; i < end; i++) a->y[i] = a->sums[i];
}
