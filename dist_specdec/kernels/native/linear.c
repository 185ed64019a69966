// Matrix products and table lookups on packed weights.
//
// Weights are cut into panels of PANEL outputs, and a panel into steps along the inputs: one fp32
// input, or a pair of bf16 ones, per step. Each output has one accumulator that takes the steps in
// order, so its value cannot depend on the rows, tiles or threads around it.
#include "team.h"

#define PANEL (LANES * TILE_VECTORS)
#define CHUNK 64        // steps kept in L1 while every row passes over them
#define BLOCK_ROWS 264  // rows whose accumulators are kept at once
#define AHEAD 4096      // bytes between a load and its prefetch

enum { FLOAT32, BFLOAT16, INT8 };
const int64_t panel_width = PANEL;

INLINE int64_t step_bytes(int format) { return format == INT8 ? 2 * PANEL : 4 * PANEL; }

INLINE Floats load_step(int format, const char *step, int vector) {
  if (format != INT8) return load(step + 4 * LANES * vector);
  // Small integers are exact in bf16, so the upper halves of two floats make a pair.
  Words even = (Words)load_int8(step + LANES * vector);
  Words odd = (Words)load_int8(step + PANEL + LANES * vector);
  return (Floats)(even >> 16 | odd);
}

typedef struct {
  const char *weights, *prefetch;
  const float *x;  // a 4-byte word per step
  float *sums;
  int64_t steps, x_stride, prefetch_stride;
  int fresh;
} Tile;

INLINE void multiply_tile(const int format, const int rows, Tile t) {
  Floats sums[TILE_ROWS][TILE_VECTORS];
  UNROLL for (int r = 0; r < rows; r++)
    UNROLL for (int v = 0; v < TILE_VECTORS; v++)
      sums[r][v] = t.fresh ? splat(0) : load(t.sums + r * PANEL + v * LANES);
  for (int64_t s = 0; s < t.steps; s++) {
    const int lines = t.prefetch_stride > 64 ? step_bytes(format) / 64 : 1;
    for (int line = 0; line < lines; line++) __builtin_prefetch(t.prefetch + 64 * line, 0, 2);
    t.prefetch += t.prefetch_stride;
    Floats w[TILE_VECTORS];
    UNROLL for (int v = 0; v < TILE_VECTORS; v++)
      w[v] = load_step(format, t.weights + s * step_bytes(format), v);
    UNROLL for (int r = 0; r < rows; r++) {
      Floats x = splat(t.x[r * t.x_stride + s]);
      UNROLL for (int v = 0; v < TILE_VECTORS; v++)
        sums[r][v] = format == FLOAT32 ? fused(w[v], x, sums[r][v]) : dot_pairs(sums[r][v], w[v], x);
    }
  }
  UNROLL for (int r = 0; r < rows; r++)
    UNROLL for (int v = 0; v < TILE_VECTORS; v++) store(t.sums + r * PANEL + v * LANES, sums[r][v]);
}

typedef struct {
  float *y, *staged;  // staged: [rows, staged_stride] words of scratch
  const float *x, *scales;
  const char *weights;
  int64_t rows, inputs, outputs, steps, staged_stride, format;
} Linear;

INLINE void multiply_panel(const int format, const Linear *a, int64_t panel, int64_t first,
                           int64_t rows) {
  _Alignas(64) float sums[BLOCK_ROWS * PANEL];
  const int64_t bytes = step_bytes(format), tiles = (rows + TILE_ROWS - 1) / TILE_ROWS;
  const int64_t chunk = tiles == 1 ? a->steps : CHUNK;
  for (int64_t step = 0; step < a->steps; step += chunk) {
    Tile t = {.weights = a->weights + (panel * a->steps + step) * bytes,
              .steps = lesser(chunk, a->steps - step),
              .x_stride = a->staged_stride,
              .fresh = step == 0};
    // The tiles share out the prefetch of the next chunk, so that memory never idles.
    t.prefetch = t.weights + (tiles == 1 ? AHEAD : t.steps * bytes);
    t.prefetch_stride = (bytes + tiles - 1) / tiles;
    for (int64_t tile = 0, row = 0; tile < tiles; tile++) {
      int64_t count = (rows - row) / (tiles - tile);
      t.x = a->staged + (first + row) * t.x_stride + step;
      t.sums = sums + row * PANEL;
      WITH_ROWS(count, multiply_tile(format, ROWS, t));
      t.prefetch += t.steps * t.prefetch_stride;
      row += count;
    }
  }
  const int64_t column = panel * PANEL, width = lesser(PANEL, a->outputs - column);
  for (int64_t row = 0; row < rows; row++)
    for (int64_t i = 0; i < width; i += LANES) {
      Floats sum = load(sums + row * PANEL + i);
      if (format == INT8) sum *= load(a->scales + column + i);
      store_up_to(a->y + (first + row) * a->outputs + column + i, sum, width - i);
    }
}

void linear(const Linear *a, Worker *worker) {
  const int64_t inputs = a->inputs;
  FOR_MY_SHARE(row, a->rows, worker) {
    const float *x = a->x + row * inputs;
    void *staged = a->staged + row * a->staged_stride;
    if (a->format == FLOAT32) {
      memcpy(staged, x, 4 * inputs);
      continue;
    }
    for (int64_t i = 0; i < inputs; i++) ((Bf16 *)staged)[i] = to_bf16(x[i]);
    if (inputs % 2) ((Bf16 *)staged)[inputs] = 0;
  }
  barrier(worker);
  const int64_t panels = (a->outputs + PANEL - 1) / PANEL;
  const int64_t blocks = (a->rows + BLOCK_ROWS - 1) / BLOCK_ROWS;
  for (int64_t block = 0; block < blocks; block++) {
    int64_t first = a->rows * block / blocks, rows = a->rows * (block + 1) / blocks - first;
    FOR_MY_SHARE(panel, panels, worker) {
      if (a->format == FLOAT32) multiply_panel(FLOAT32, a, panel, first, rows);
      else if (a->format == BFLOAT16) multiply_panel(BFLOAT16, a, panel, first, rows);
      else multiply_panel(INT8, a, panel, first, rows);
    }
  }
}

typedef struct {
  float *y;
  const int32_t *tokens;
  const char *weights;
  int64_t rows, width, vocab, first, steps, format;
  double scale;
} Embed;

void embed(const Embed *a, Worker *worker) {
  const float scale = a->scale;
  FOR_MY_SHARE(row, a->rows, worker) {
    float *y = a->y + row * a->width;
    int64_t id = a->tokens[row] - a->first;
    if (id < 0 || id >= a->vocab) {
      memset(y, 0, 4 * a->width);
      continue;
    }
    const void *entry = a->weights + 4 * (id / PANEL * a->steps * PANEL + id % PANEL);
    for (int64_t i = 0; i < a->width; i++)
      y[i] = scale * (a->format == FLOAT32
                          ? ((const float *)entry)[i * PANEL]
                          : from_bf16(((const Bf16 *)entry)[i / 2 * 2 * PANEL + i % 2]));
  }
}
