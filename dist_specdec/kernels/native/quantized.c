// Products and lookups on a checkpoint's own INT4, INT8 and FP8 codes, which quantized.py lays out.
//
// No weight is ever formed. Over a run of inputs that share a scale, an output gains
// scale x (sum of code x input - zero x sum of inputs). A leaf's runs are taken in order and so are
// their inputs, so an output's value cannot depend on the rows, outputs, tiles or threads around it.
//
// These products are in floats. Where `PackedCodes.in_integers` says so, integers.c's replace them.
#include "codes.h"

// With a bf16 dot product, a lane takes inputs i and i + 4 of a block at once. Every code is exact
// in bf16.
#ifdef __AVX512BF16__
#define PAIRS 1
#else
#define PAIRS 0
#endif

const int64_t codes_panel_width = PANEL;

INLINE void load_zeros(const int kind, const int vectors, Floats *to, const Matrix *m,
                       int64_t index) {
  if (m->zeros) load_scales(vectors, to, m, m->zeros, index);
  else UNROLL for (int v = 0; v < vectors; v++) to[v] = splat(kind == INT4 ? 8 : 0);
}

// Input `i` of a block, for vector `v` of the outputs: the codes, times `excess(kind, i)`.
INLINE Floats single(const int kind, const char *block, const int i, const int v) {
  if (kind == INT8) return load_int8(block + i * PANEL + v * LANES);
  if (kind == FLOAT8) return load_small_float8(block + i * PANEL + v * LANES);
  if (kind == BIASED8) {
    const Words word = (Words)load(block + 4 * (i / 4 * PANEL + v * LANES));
    return SIMD(cvtepi32_ps)((Raw)(word >> i % 4 * 8 & 255)) - BIAS;
  }
  const Words word = (Words)load(block + 4 * LANES * v);
  return SIMD(cvtepi32_ps)(i == 7 ? (Raw)(word >> 28) : (Raw)(word & 15u << 4 * i));
}

// What `single` leaves in to save an operation. These are powers of two, which round nothing.
INLINE float excess(int kind, int i) {
  return kind == FLOAT8 ? 1.f / FLOAT8_SHRINK : kind == INT4 && i < 7 ? 1 << 4 * i : 1;
}

// Inputs `i` and `i + 4` as bf16. A nibble becomes the top of the mantissa of 16 + code.
INLINE Floats pair(const int kind, const char *block, const int i, const int v) {
  if (kind != INT4)
    return (Floats)((Words)single(kind, block, i, v) >> 16 | (Words)single(kind, block, i + 4, v));
  Words word = (Words)load(block + 4 * LANES * v);
  if (i) word >>= 4 * i - 3;
  else word <<= 3;
  return (Floats)((word & 0x00780078) | 0x41804180);
}

INLINE void stage_row(const int kind, const Product *a, int64_t row) {
  const Matrix *m = &a->matrix;
  const int paired = PAIRS && m->rounds;
  float *to = a->staged + row * a->stride, *sums = to + count_of(m->inputs, BLOCK) * BLOCK;
  for (int64_t start = 0; start < m->inputs; start += m->run) {
    float totals[BLOCK] = {0}, total = 0;
    for (int64_t at = start; at < lesser(m->inputs, start + m->run); at += BLOCK) {
      const float *from = a->x + row * m->inputs + at;
      float x[BLOCK] = {0};
      if (at + BLOCK <= m->inputs) memcpy(x, from, sizeof x);
      else memcpy(x, from, 4 * (m->inputs - at));
      if (m->rounds) for (int i = 0; i < BLOCK; i++) x[i] = from_bf16(to_bf16(x[i]));
      for (int i = 0; i < BLOCK; i++) totals[i] += x[i];
      for (int i = 0; i < BLOCK; i++) x[i] /= paired && kind == INT4 ? 1 : excess(kind, i);
      if (paired) {
        uint32_t bits[BLOCK];
        memcpy(bits, x, sizeof x);
        for (int i = 0; i < BLOCK / 2; i++) bits[i] = bits[i] >> 16 | bits[i + 4];
        memcpy(to + at / 2, bits, sizeof x / 2);
      } else memcpy(to + at, x, sizeof x);
    }
    for (int i = 0; i < BLOCK; i++) total += totals[i];
    *sums++ = total;
  }
}

INLINE void accumulate(const int kind, const int paired, const int rows, const int vectors,
                       Floats sums[][VECTORS], const char *block, int i, const float *x,
                       int64_t stride) {
  Floats w[VECTORS];
  // Makes each step load its words again. Held in registers, they would push out sums.
  if (rows > 2 || LANES == 8) __asm__ volatile("" ::: "memory");
  UNROLL for (int v = 0; v < vectors; v++)
    w[v] = paired ? pair(kind, block, i, v) : single(kind, block, i, v);
  UNROLL for (int r = 0; r < rows; r++) {
    const Floats own = splat(x[r * stride + i]);
    UNROLL for (int v = 0; v < vectors; v++)
      sums[r][v] = paired ? dot_pairs(sums[r][v], w[v], own) : fused(w[v], own, sums[r][v]);
  }
}

// `rows` rows from `row` on, and `vectors` of the panel's vectors from `first` on.
INLINE void multiply_tile(const int kind, const int paired, const int rows, const int vectors,
                          const Product *a, int64_t panel, int64_t row, int first,
                          Totals *top) {
  const Matrix *m = &a->matrix;
  const int64_t blocks = count_of(m->inputs, BLOCK), steps = paired ? BLOCK / 2 : BLOCK;
  const int64_t stride = a->stride, run = m->run / BLOCK, runs_a_group = count_of(m->group, m->run);
  const char *block = m->codes + panel * blocks * block_bytes(kind);
  const float *x = a->staged + row * stride, *x_sums = x + blocks * BLOCK;
  int64_t scale = panel * count_of(m->inputs, m->group) * PANEL + first * LANES, within = 0;
  const Leaf *leaf = a->order.leaves;
  Floats sums[TILE_ROWS][VECTORS];
  block += first * LANES * (kind == INT4 ? 4 : 1);
  for (int64_t left = blocks; left > 0; left -= run, x_sums++) {
    UNROLL for (int r = 0; r < rows; r++)
      UNROLL for (int v = 0; v < vectors; v++) sums[r][v] = splat(0);
    for (int64_t n = lesser(run, left); n; n--, block += block_bytes(kind), x += steps) {
      UNROLL for (int line = 0; line < block_bytes(kind); line += 64)
        __builtin_prefetch(block + AHEAD + line, 0, 3);
      if (rows <= 2 || (paired && kind == INT4))
        UNROLL for (int i = 0; i < steps; i++)
          accumulate(kind, paired, rows, vectors, sums, block, i, x, stride);
      else  // a step is long enough to hide the loop, and this compiles several times faster
        ROLLED for (int i = 0; i < steps; i++)
          accumulate(kind, paired, rows, vectors, sums, block, i, x, stride);
    }
    Floats factors[VECTORS];
    load_zeros(kind, vectors, factors, m, scale);
    UNROLL for (int v = 0; v < vectors; v++) {
      if (paired && kind == INT4) factors[v] += 16;
      UNROLL for (int r = 0; r < rows; r++)
        sums[r][v] = fused(-factors[v], splat(x_sums[r * stride]), sums[r][v]);
    }
    load_scales(vectors, factors, m, m->scales, scale);
    UNROLL for (int v = 0; v < vectors; v++)
      UNROLL for (int r = 0; r < rows; r++)
        (*top)[r][first + v] = fused(sums[r][v], factors[v], (*top)[r][first + v]);
    if ((blocks - left + run) * BLOCK >= leaf->stop)
      top = end_leaf(rows, vectors, first, leaf++, top);
    if (++within == runs_a_group) within = 0, scale += PANEL;
  }
}

// One or two rows take the whole panel even in AVX2, or they would wait on their own sums.
INLINE void multiply_rows(const int kind, const int paired, const int rows, const Product *a,
                          int64_t panel, int64_t row, Totals *stack) {
  const int vectors = rows <= 2 ? VECTORS : TILE_VECTORS;
  ROLLED for (int first = 0; first < VECTORS; first += vectors)
    multiply_tile(kind, paired, rows, vectors, a, panel, row, first, stack);
}

INLINE void multiply_panel(const int kind, const Product *a, int64_t panel) {
  const Matrix *m = &a->matrix;
  for (int64_t row = 0, count; row < a->rows; row += count) {
    count = next_tile_rows(a->rows - row);
    Totals stack[a->order.depth];
    memset(stack, 0, count * sizeof stack[0][0]);
    if (PAIRS && m->rounds) WITH_ROWS(count, multiply_rows(kind, 1, ROWS, a, panel, row, stack))
    else WITH_ROWS(count, multiply_rows(kind, 0, ROWS, a, panel, row, stack))
    write_tile(a, panel, row, count, stack);
  }
}

#define WITH_KIND(m, function, ...)                          \
  ((m)->kind == INT4   ? function(INT4, __VA_ARGS__)         \
   : (m)->kind == INT8 ? function(INT8, __VA_ARGS__)         \
                       : function(FLOAT8, __VA_ARGS__))

// A product's first call: lays x out as the tiles read it, and sums each run of its inputs.
void stage_for_codes(const Product *a, Part *part) {
  FOR_MY_SHARE(row, a->rows, part) WITH_KIND(&a->matrix, stage_row, a, row);
}

// A product's second call: y = staged x times the matrix's transpose. Parts share the panels.
void multiply_codes(const Product *a, Part *part) {
  FOR_MY_SHARE(panel, count_of(a->matrix.outputs, PANEL), part)
    WITH_KIND(&a->matrix, multiply_panel, a, panel);
}

typedef struct {
  Matrix matrix;
  float *y;
  const int32_t *tokens;
  int64_t rows, first;
  double scale;
} Lookup;

INLINE void look_up(const int kind, const Lookup *a, float *y, int64_t id) {
  const Matrix *m = &a->matrix;
  const int64_t panel = id / PANEL, v = id % PANEL / LANES, lane = id % LANES;
  const char *codes = m->codes + panel * count_of(m->inputs, BLOCK) * block_bytes(kind);
  int64_t index = panel * count_of(m->inputs, m->group) * PANEL + v * LANES;
  for (int64_t start = 0; start < m->inputs; start += m->group, index += PANEL) {
    Floats scales, zeros;
    load_scales(1, &scales, m, m->scales, index), load_zeros(kind, 1, &zeros, m, index);
    for (int64_t i = start; i < lesser(m->inputs, start + m->group); i++) {
      const char *block = codes + i / BLOCK * block_bytes(kind);
      const float code = single(kind, block, i % BLOCK, v)[lane] / excess(kind, i % BLOCK);
      const float weight = (code - zeros[lane]) * scales[lane];
      y[i] = (m->rounds ? from_bf16(to_bf16(weight)) : weight) * (float)a->scale;
    }
  }
}

// Embedding lookup: each token's row, dequantized and scaled, or zeros if the table lacks the id.
void embed_codes(const Lookup *a, Part *part) {
  const Matrix *m = &a->matrix;
  FOR_MY_SHARE(row, a->rows, part) {
    float *y = a->y + row * m->inputs;
    const int64_t id = a->tokens[row] - a->first;
    if (id < 0 || id >= m->outputs) memset(y, 0, 4 * m->inputs);
    else if (m->kind == BIASED8) look_up(BIASED8, a, y, id);
    else WITH_KIND(m, look_up, a, y, id);
  }
}
