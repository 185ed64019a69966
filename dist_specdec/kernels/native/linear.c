// Matrix products and table lookups on the weights that packing.py lays out.
//
// Each output has one accumulator that takes its panel's steps in order, so its value cannot depend
// on the rows, tiles or threads around it.
#include "panels.h"

#define BLOCK_ROWS 264  // rows whose accumulators are kept at once
#define AHEAD 4096      // bytes by which prefetching leads, beyond a chunk
#ifdef __SSE4A__
#define LOCALITY 0  // on AMD, weights that bypass L2 stream about 5% faster
#else
#define LOCALITY 3
#endif

// Every loop over a chunk fetches a part of the next one, so that memory never idles.
typedef struct {
  const char *at;
  int64_t stride;  // bytes a step
} Prefetch;

INLINE void prefetch_step(Prefetch *p) {
  __builtin_prefetch(p->at, 0, LOCALITY);
  if (p->stride > 64) __builtin_prefetch(p->at + 64, 0, LOCALITY);
  if (p->stride > 128) {
    __builtin_prefetch(p->at + 128, 0, LOCALITY);
    __builtin_prefetch(p->at + 192, 0, LOCALITY);
  }
  p->at += p->stride;
}

// `x` is [rows, CHUNK] words and `totals` is [rows, PANEL].
INLINE Prefetch multiply_tile(const int pairs, const int rows, const float *weights, const float *x,
                              int64_t steps, float *totals, int fresh, Prefetch next) {
  Floats sums[TILE_ROWS][TILE_VECTORS];
  UNROLL for (int r = 0; r < rows; r++)
    UNROLL for (int v = 0; v < TILE_VECTORS; v++)
      sums[r][v] = fresh ? splat(0) : load(totals + r * PANEL + v * LANES);
  for (int64_t s = 0; s < steps; s++) {
    prefetch_step(&next);
    Floats w[TILE_VECTORS];
    UNROLL for (int v = 0; v < TILE_VECTORS; v++) w[v] = load(weights + s * PANEL + v * LANES);
    UNROLL for (int r = 0; r < rows; r++) {
      Floats word = splat(x[r * CHUNK + s]);
      UNROLL for (int v = 0; v < TILE_VECTORS; v++)
        sums[r][v] = pairs ? dot_pairs(sums[r][v], w[v], word) : fused(w[v], word, sums[r][v]);
    }
  }
  UNROLL for (int r = 0; r < rows; r++)
    UNROLL for (int v = 0; v < TILE_VECTORS; v++) store(totals + r * PANEL + v * LANES, sums[r][v]);
  return next;
}

// Small integers are exact in bf16, so the upper halves of two floats make a pair.
INLINE Prefetch expand_int8(float *to, const char *from, int64_t steps, Prefetch next) {
  for (int64_t s = 0; s < steps; s++, to += PANEL, from += 2 * PANEL) {
    prefetch_step(&next);
    UNROLL for (int i = 0; i < PANEL; i += LANES)
      store(to + i, (Floats)((Words)load_int8(from + i) >> 16 | (Words)load_int8(from + PANEL + i)));
  }
  return next;
}

INLINE Prefetch expand_bfloat12(float *to, const char *from, int64_t steps, const float *floors,
                                Prefetch next) {
  Words floor[TILE_VECTORS];
  UNROLL for (int v = 0; v < TILE_VECTORS; v++) floor[v] = (Words)load(floors + v * LANES);
  for (int64_t s = 0; s < steps; s += 4 / TILE_VECTORS, to += 4 * LANES, from += 12 * LANES) {
    UNROLL for (int i = 0; i < 4 / TILE_VECTORS; i++) prefetch_step(&next);
    Words w[4];
    UNROLL for (int v = 0; v < 3; v++) w[v] = (Words)load(from + 4 * LANES * v);
    w[3] = last_codes(w);
    UNROLL for (int v = 0; v < 4; v++)
      store(to + v * LANES, (Floats)((w[v] & CODE_BITS) + floor[v % TILE_VECTORS]));
  }
  return next;
}

typedef struct {
  float *y, *staged;  // staged: scratch for x as [chunks, rows, CHUNK] words
  const float *x;
  const char *weights;
  const float *per_output;  // INT8's scales or BFLOAT12's exponent floors
  const uint32_t *patches;
  const int64_t *patch_starts;
  int64_t rows, inputs, outputs, steps, format;
} Linear;

static void multiply_panel(const Linear *a, int64_t panel, int64_t first, int64_t rows) {
  _Alignas(64) float totals[BLOCK_ROWS * PANEL], expanded[CHUNK * PANEL];
  const int64_t bytes = step_bytes(a->format), chunks = (a->steps + CHUNK - 1) / CHUNK;
  const int64_t tiles = (rows + TILE_ROWS - 1) / TILE_ROWS, column = panel * PANEL;
  const int64_t loops = tiles + (a->format >= INT8), stride = (bytes + loops - 1) / loops;
  for (int64_t chunk = 0; chunk < chunks; chunk++) {
    const int64_t steps = lesser(CHUNK, a->steps - chunk * CHUNK);
    const char *stored = a->weights + (panel * a->steps + chunk * CHUNK) * bytes;
    const float *weights = a->format >= INT8 ? expanded : (const float *)stored;
    Prefetch next = {stored + CHUNK * bytes + AHEAD, stride};
    if (a->format == INT8) next = expand_int8(expanded, stored, steps, next);
    if (a->format == BFLOAT12) {
      next = expand_bfloat12(expanded, stored, steps, a->per_output + column, next);
      const int64_t *starts = a->patch_starts + panel * chunks + chunk;
      for (int64_t i = starts[0]; i < starts[1]; i++)
        memcpy((Bf16 *)expanded + (a->patches[i] >> 16), a->patches + i, sizeof(Bf16));
    }
    for (int64_t row = 0, count; row < rows; row += count) {
      // Tiles of one or two rows would wait on their own accumulators.
      count = rows - row == 7 || rows - row == 8 ? 4 : lesser(TILE_ROWS, rows - row);
      const float *x = a->staged + (chunk * a->rows + first + row) * CHUNK;
      float *own = totals + row * PANEL;
      if (a->format == FLOAT32)
        WITH_ROWS(count, next = multiply_tile(0, ROWS, weights, x, steps, own, !chunk, next))
      else
        WITH_ROWS(count, next = multiply_tile(1, ROWS, weights, x, steps, own, !chunk, next))
    }
  }
  const int64_t width = lesser(PANEL, a->outputs - column);
  for (int64_t row = 0; row < rows; row++)
    for (int64_t i = 0; i < width; i += LANES) {
      Floats sum = load(totals + row * PANEL + i);
      if (a->format == INT8) sum *= load(a->per_output + column + i);
      store_up_to(a->y + (first + row) * a->outputs + column + i, sum, width - i);
    }
}

static void stage_row(const Linear *a, int64_t row) {
  const int64_t span = a->format == FLOAT32 ? CHUNK : 2 * CHUNK;
  for (int64_t start = 0; start < a->inputs; start += span) {
    const float *x = a->x + row * a->inputs + start;
    const int64_t count = lesser(span, a->inputs - start);
    void *staged = a->staged + (start / span * a->rows + row) * CHUNK;
    if (a->format == FLOAT32) {
      memcpy(staged, x, 4 * count);
      continue;
    }
    for (int64_t i = 0; i < count; i++) ((Bf16 *)staged)[i] = to_bf16(x[i]);
    if (count % 2) ((Bf16 *)staged)[count] = 0;
  }
}

void linear(const Linear *a, Worker *worker) {
  FOR_MY_SHARE(row, a->rows, worker) stage_row(a, row);
  barrier(worker);
  const int64_t panels = (a->outputs + PANEL - 1) / PANEL;
  const int64_t blocks = (a->rows + BLOCK_ROWS - 1) / BLOCK_ROWS;
  for (int64_t block = 0; block < blocks; block++) {
    const int64_t first = a->rows * block / blocks, end = a->rows * (block + 1) / blocks;
    FOR_MY_SHARE(panel, panels, worker) multiply_panel(a, panel, first, end - first);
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
