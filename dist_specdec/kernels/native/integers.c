// Products on INT4 and INT8 codes in integer arithmetic, for bf16 engines on AVX2.
//
// AVX2 has no bf16 product, but one instruction multiplies sixteen 16-bit integers, where another
// does eight floats, and codes need no conversion for it. So each run of a row's inputs, once
// rounded to bf16, is written as integers times one power of two. That is exact for the top eight
// binades of the run. A smaller input moves by at most 2^-15 of the run's largest.
//
// A run's sum is exact, and the runs are scaled and added as in quantized.c. So an output's value
// cannot depend on the rows, outputs, tiles or threads around it.
#include "codes.h"

const int64_t multiplies_integers = LANES == 8;

#if LANES == 8

#define PAIRS (BLOCK / 2)  // a lane takes two inputs at once
#define LONGEST_RUN 128    // MAX_GRAIN in config/sharding.py; its sum fits in 31 bits
#define TOP_BIT 14         // of the integer for a run's largest input

// What the tiles need to know of one run of one row, beside its integers.
typedef struct {
  int32_t start;  // what its sums start from, which takes off a zero that all outputs share
  float total;    // of its integers
  float unit;     // an integer's worth
} Run;

// The codes that meet pair `i` of a block's inputs, for vector `v` of the outputs.
INLINE Raw code_pairs(const int kind, const char *block, const int i, const int v) {
  if (kind == INT4) {
    const Raw codes = _mm256_srli_epi16((Raw)load(block + 4 * LANES * v), 4 * i);
    return i == PAIRS - 1 ? codes : (Raw)((Halves)codes & 15);
  }
  const Raw codes = (Raw)load(block + 4 * (i / 2 * PANEL + v * LANES));
  return i % 2 ? _mm256_srli_epi16(codes, 8) : (Raw)((Halves)codes & 255);
}

// A block's integers in 16 bits, paired as `code_pairs` pairs the codes.
INLINE Shorts input_pairs(const int kind, Ints block) {
  const HalfRaw narrow = _mm_packs_epi32(_mm256_castsi256_si128((Raw)block),
                                         _mm256_extracti128_si256((Raw)block, 1));
  if (kind == INT4) return (Shorts)_mm_unpacklo_epi16(narrow, _mm_srli_si128(narrow, 8));
  enum { ORDER = _MM_SHUFFLE(3, 1, 2, 0) };
  return (Shorts)_mm_shufflehi_epi16(_mm_shufflelo_epi16(narrow, ORDER), ORDER);
}

INLINE float power_of_two(int exponent) { return from_bf16((exponent + 127) << 7); }

// Writes `count` inputs, a run or what is left of the row, as integers.
INLINE Run stage_run(const int kind, const Matrix *m, const float *x, int64_t count, Shorts *to) {
  const int64_t blocks = count_of(count, BLOCK);
  Floats rounded[LONGEST_RUN / BLOCK];
  Ints fields = {0}, totals = {0};
  for (int64_t b = 0; b < blocks; b++) {
    const Words bits = (Words)load_up_to(x + b * BLOCK, count - b * BLOCK);
    rounded[b] = (Floats)((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000);  // as `to_bf16`
    fields = (Ints)_mm256_max_epi32((Raw)fields, (Raw)((Words)rounded[b] >> 23 & 255));
  }
  const int field = lane_max(_mm256_cvtepi32_ps((Raw)fields));  // the largest exponent field
  const int exponent = greater(field - 127 - TOP_BIT, -126);
  for (int64_t b = 0; b < blocks; b++) {
    const Ints integers = (Ints)_mm256_cvtps_epi32(rounded[b] * power_of_two(-exponent));
    to[b] = input_pairs(kind, integers);
    totals = (Ints)((Words)totals + (Words)integers);
  }
  if (field == 255) return (Run){.unit = __builtin_nanf("")};  // no integer is infinite, or NaN
  const float total = lane_sum(_mm256_cvtepi32_ps((Raw)totals));
  const int shared_zero = kind == BIASED8 ? BIAS : m->zeros ? 0 : 8;
  return (Run){-shared_zero * (int32_t)total, total, power_of_two(exponent)};
}

INLINE void stage_row(const int kind, const Product *a, int64_t row) {
  const Matrix *m = &a->matrix;
  Shorts *to = (Shorts *)(a->staged + row * a->stride);
  Run *runs = (Run *)(to + count_of(m->inputs, BLOCK));
  for (int64_t start = 0; start < m->inputs; start += m->run)
    *runs++ = stage_run(kind, m, a->x + row * m->inputs + start, lesser(m->run, m->inputs - start),
                        to + start / BLOCK);
}

// A product's first call: writes x as integers, run by run.
void stage_integers(const Product *a, Part *part) {
  FOR_MY_SHARE(row, a->rows, part) {
    if (a->matrix.kind == INT4) stage_row(INT4, a, row);
    else stage_row(BIASED8, a, row);
  }
}

// The same run as `first`, so many rows further on.
INLINE const Run *run_of(const Run *first, int rows, int64_t stride) {
  return (const Run *)((const float *)first + rows * stride);
}

// Adds one block's products to a tile's sums. `x` is the first row's pairs.
INLINE void multiply_block(const int kind, const int rows, const int vectors, Ints sums[][VECTORS],
                           const char *block, const float *x, int64_t stride) {
  UNROLL for (int i = 0; i < PAIRS; i++) {
    Raw codes[VECTORS];
    // Makes each step load its words again. Held in registers, they would push out sums.
    if (rows > 1) __asm__ volatile("" ::: "memory");
    UNROLL for (int v = 0; v < vectors; v++) codes[v] = code_pairs(kind, block, i, v);
    UNROLL for (int r = 0; r < rows; r++) {
      const Raw inputs = (Raw)splat(x[r * stride + i]);
      UNROLL for (int v = 0; v < vectors; v++) {
        const Ints products = (Ints)_mm256_madd_epi16(codes[v], inputs);
        sums[r][v] = (Ints)settled((Floats)(sums[r][v] + products));
      }
    }
  }
}

// `rows` rows from `row` on, and `vectors` of the panel's vectors from `first` on.
INLINE void multiply_tile(const int kind, const int rows, const int vectors, const Product *a,
                          int64_t panel, int64_t row, int first, Totals *top) {
  const Matrix *m = &a->matrix;
  const int64_t blocks = count_of(m->inputs, BLOCK), stride = a->stride;
  const int64_t run = m->run / BLOCK, runs_a_group = count_of(m->group, m->run);
  const char *block = m->codes + panel * blocks * block_bytes(kind) + 4 * LANES * first;
  const float *x = a->staged + row * stride;
  const Run *runs = (const Run *)(x + blocks * PAIRS);
  int64_t scale = panel * count_of(m->inputs, m->group) * PANEL + first * LANES, within = 0;
  const Leaf *leaf = a->order.leaves;
  for (int64_t left = blocks; left > 0; left -= run, runs++) {
    Ints sums[TILE_ROWS][VECTORS];
    UNROLL for (int r = 0; r < rows; r++)
      UNROLL for (int v = 0; v < vectors; v++)
        sums[r][v] = (Ints)_mm256_set1_epi32(run_of(runs, r, stride)->start);
    for (int64_t n = lesser(run, left); n; n--, block += block_bytes(kind), x += PAIRS) {
      UNROLL for (int line = 0; line < block_bytes(kind); line += 64 * VECTORS / vectors)
        __builtin_prefetch(block + AHEAD + line, 0, 3);
      multiply_block(kind, rows, vectors, sums, block, x, stride);
    }
    Floats values[TILE_ROWS][VECTORS], factors[VECTORS];
    UNROLL for (int r = 0; r < rows; r++)
      UNROLL for (int v = 0; v < vectors; v++) values[r][v] = _mm256_cvtepi32_ps((Raw)sums[r][v]);
    if (m->zeros) {
      load_scales(vectors, factors, m, m->zeros, scale);
      UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int v = 0; v < vectors; v++)
          values[r][v] = fused(-factors[v], splat(run_of(runs, r, stride)->total), values[r][v]);
    }
    load_scales(vectors, factors, m, m->scales, scale);
    UNROLL for (int r = 0; r < rows; r++)
      UNROLL for (int v = 0; v < vectors; v++) {
        const Floats value = values[r][v] * run_of(runs, r, stride)->unit;
        (*top)[r][first + v] = fused(value, factors[v], (*top)[r][first + v]);
      }
    if ((blocks - left + run) * BLOCK >= leaf->stop)
      top = end_leaf(rows, vectors, first, leaf++, top);
    if (++within == runs_a_group) within = 0, scale += PANEL;
  }
}

// One or two rows take the whole panel, which halves their loads of x.
INLINE void multiply_rows(const int kind, const int rows, const Product *a, int64_t panel,
                          int64_t row, Totals *stack) {
  const int vectors = rows <= 2 ? VECTORS : TILE_VECTORS;
  ROLLED for (int first = 0; first < VECTORS; first += vectors)
    multiply_tile(kind, rows, vectors, a, panel, row, first, stack);
}

// A product's second call: y = staged x times the matrix's transpose. Parts share the panels.
void multiply_integers(const Product *a, Part *part) {
  FOR_MY_SHARE(panel, count_of(a->matrix.outputs, PANEL), part)
    for (int64_t row = 0, count; row < a->rows; row += count) {
      count = next_tile_rows(a->rows - row);
      Totals stack[a->order.depth];
      memset(stack, 0, count * sizeof stack[0][0]);
      if (a->matrix.kind == INT4) WITH_ROWS(count, multiply_rows(INT4, ROWS, a, panel, row, stack))
      else WITH_ROWS(count, multiply_rows(BIASED8, ROWS, a, panel, row, stack))
      write_tile(a, panel, row, count, stack);
    }
}

#endif
