// Latent attention's work before and after the keys are read: writing entries, and the products of
// each head with its rows of `kv_b_proj`. That matrix is widened to fp32 a few rows at a time.
#include <math.h>

#include "codes.h"
#include "latent.h"

#define MATRIX_ROWS_AT_ONCE 8  // widened together; they stay in the first cache
#define BATCH_ROWS_AT_ONCE 48  // that share one widening

// RoPE that leaves a pair's values half of `dim` apart, even if they came `interleaved`.
INLINE void rotate_pairs(float *y, const float *x, const float *rotation, int64_t dim,
                         int interleaved, float scale) {
  float apart[dim];
  for (int64_t i = 0; i < dim; i++) apart[interleaved ? i % 2 * (dim / 2) + i / 2 : i] = x[i];
  rotate(y, apart, rotation, dim, scale);
}

INLINE void layer_norm(float *y, const float *x, const float *weight, const float *bias, int64_t n,
                       float eps) {
  Floats sum = {0};
  for (int64_t i = 0; i < n; i += LANES) sum += load_up_to(x + i, n - i);
  const float mean = lane_sum(sum) / n;
  for (int64_t i = 0; i < n; i++) y[i] = x[i] - mean;
  normalise(y, y, weight, n, eps);
  for (int64_t i = 0; i < n; i++) y[i] += bias[i];
}

typedef struct {
  Entries entries;
  const float *compressed, *norm, *rotation;
  const float *index_keys, *index_weight, *index_bias;  // NULL without an indexer
  int64_t rank, rope_dim, interleaved;
  double eps;
} StoreEntries;

// Norms and rotates each row's latent and keys, and writes them to the cache.
void store_entries(const StoreEntries *a, Part *part) {
  const Entries *e = &a->entries;
  const int64_t key_width = a->rank + a->rope_dim, index_dim = e->width - key_width;
  float entry[e->width], *index_key = entry + key_width;
  FOR_MY_SHARE(row, e->rows, part) {
    const float *x = a->compressed + row * key_width, *rotation = a->rotation + row * a->rope_dim;
    normalise(entry, x, a->norm, a->rank, a->eps);
    rotate_pairs(entry + a->rank, x + a->rank, rotation, a->rope_dim, a->interleaved, 1);
    if (a->index_keys) {
      const float *key = a->index_keys + row * index_dim;
      layer_norm(index_key, key, a->index_weight, a->index_bias, index_dim, a->eps);
      rotate(index_key, index_key, rotation, a->rope_dim, 1);
    }
    write_entries(entry_at(e, row, e->places[row]), 1, entry, e->width, e->item_bytes);
  }
}

typedef struct {
  Entries entries;  // of the group's first layer
  const int32_t *paths;
  int64_t path_rows, layers;
} KeepEntries;

// As `keep_paths` in movement.c. A page's layers lie end to end.
void keep_entries(const KeepEntries *a, Part *part) {
  const Entries *e = &a->entries;
  const int64_t bytes = e->width * e->item_bytes;
  FOR_MY_SHARE(layer, a->layers, part) {
    for (int64_t i = 0; i < a->path_rows; i++) {
      const int64_t row = a->paths[i], offset = layer * PAGE * bytes;
      if (row < 0 || e->places[row] == e->positions[row]) continue;
      char *target = entry_at(e, row, e->positions[row]);
      memcpy(target + offset, entry_at(e, row, e->places[row]) + offset, bytes);
    }
  }
}

// `kv_b_proj`, row by row as it is stored: [heads, nope_dim + value_dim, rank].
typedef struct {
  const char *values;
  const char *scales, *zeros;  // [rows, groups]; NULL for plain values, or for the usual zero
  int64_t kind, float_type, group;  // float_type: of the scales, or else of the values
  int64_t heads, rank, nope_dim, value_dim;
} ByHead;

INLINE float scalar_at(const char *table, int64_t index, int64_t type) {
  if (type == FLOAT32) return ((const float *)table)[index];
  const uint16_t bits = ((const uint16_t *)table)[index];
  return type == BFLOAT16 ? from_bf16(bits) : _cvtsh_ss(bits);
}

// Dequantizes one row, to the very values of `Quantized.expand`. Its padding is finite.
static void widen_codes(float *y, const ByHead *m, const char *codes, int64_t row) {
  const int64_t rank = m->rank, groups = count_of(rank, m->group);
  if (m->kind == FLOAT8) {
    widen_entries(y, codes, rank, 1);
  } else {
    if (rank % LANES) store(y + rank / LANES * LANES, splat(0));
    if (m->kind == INT8) for (int64_t i = 0; i < rank; i++) y[i] = (int8_t)codes[i];
    else for (int64_t i = 0; i < rank / 2; i++)
      y[2 * i] = codes[i] & 15, y[2 * i + 1] = codes[i] >> 4 & 15;
  }
  for (int64_t group = 0; group < groups; group++) {
    const int64_t index = row * groups + group, end = lesser(rank, (group + 1) * m->group);
    const float scale = scalar_at(m->scales, index, m->float_type);
    const float usual_zero = m->kind == INT4 ? 8 : 0;
    const float zero = m->zeros ? scalar_at(m->zeros, index, m->float_type) : usual_zero;
    for (int64_t i = group * m->group; i < end; i += LANES)
      store(y + i, (load(y + i) - zero) * scale);
  }
}

// Widens `count` of a head's rows, from its row `first` on, each to whole vectors.
static void widen_rows(float *y, const ByHead *m, int64_t head, int64_t first, int64_t count) {
  const int64_t item_bytes = m->scales ? 1 : m->float_type == FLOAT32 ? 4 : 2;
  const int64_t bytes = m->scales && m->kind == INT4 ? m->rank / 2 : m->rank * item_bytes;
  for (int64_t i = 0; i < count; i++, y += rounded_up(m->rank, LANES)) {
    const int64_t row = head * (m->nope_dim + m->value_dim) + first + i;
    const char *values = m->values + row * bytes;
    for (int64_t line = 0; line < bytes; line += 64) __builtin_prefetch(values + AHEAD + line);
    if (m->scales) widen_codes(y, m, values, row);
    else widen_entries(y, values, m->rank, item_bytes);
  }
}

typedef struct {
  ByHead matrix;
  float *y;
  const float *queries, *rotation;
  const int32_t *positions;
  int64_t rows, rope_dim, interleaved, growth_period;
  double scale, growth;
} Absorb;

// `absorb` for one head of some rows.
static void absorb_rows(const Absorb *a, int64_t head, int64_t first, int64_t rows) {
  const ByHead *m = &a->matrix;
  const int64_t width = rounded_up(m->rank, LANES), query_dim = m->nope_dim + a->rope_dim;
  const float *queries = a->queries + (first * m->heads + head) * query_dim;
  _Alignas(64) float weights[MATRIX_ROWS_AT_ONCE * width], sums[rows * width];
  memset(sums, 0, sizeof sums);
  for (int64_t d = 0; d < m->nope_dim; d += MATRIX_ROWS_AT_ONCE) {
    const int64_t depth = lesser(MATRIX_ROWS_AT_ONCE, m->nope_dim - d);
    widen_rows(weights, m, head, d, depth);
    const Scalars by_row = {queries + d, m->heads * query_dim, 1};
    add_products(sums, by_row, weights, rows, depth, width);
  }
  for (int64_t r = 0; r < rows; r++) {
    const int64_t row = first + r, periods = a->positions[row] / a->growth_period;
    const float scale = a->growth ? a->scale * (1 + a->growth * log(1 + periods)) : a->scale;
    const float *rotary = queries + r * m->heads * query_dim + m->nope_dim;
    const float *rotation = a->rotation + row * a->rope_dim;
    float *y = a->y + (row * m->heads + head) * (m->rank + a->rope_dim);
    for (int64_t i = 0; i < m->rank; i++) y[i] = sums[r * width + i] * scale;
    rotate_pairs(y + m->rank, rotary, rotation, a->rope_dim, a->interleaved, scale);
  }
}

// Turns each head's query into one that meets the entries, and scales it.
void absorb(const Absorb *a, Part *part) {
  FOR_MY_SHARE(head, a->matrix.heads, part)
    for (int64_t row = 0; row < a->rows; row += BATCH_ROWS_AT_ONCE)
      absorb_rows(a, head, row, lesser(BATCH_ROWS_AT_ONCE, a->rows - row));
}

typedef struct {
  ByHead matrix;
  float *y;
  const float *mixed;
  int64_t rows;
} Expand;

// The dot products of `rows` mixed latents with TILE_VECTORS widened rows, of which `count` count.
INLINE void expand_tile(const int rows, const ByHead *m, float *y, const float *mixed,
                        const float *weights, int64_t count) {
  const int64_t rank = m->rank, width = rounded_up(rank, LANES);
  Floats sums[TILE_ROWS][TILE_VECTORS] = {0};
  for (int64_t i = 0; i < rank; i += LANES)
    UNROLL for (int r = 0; r < rows; r++) {
      const Floats x = load_up_to(mixed + r * m->heads * rank + i, rank - i);
      UNROLL for (int d = 0; d < TILE_VECTORS; d++)
        sums[r][d] = fused(x, load(weights + d * width + i), sums[r][d]);
    }
  UNROLL for (int r = 0; r < rows; r++)
    UNROLL for (int d = 0; d < TILE_VECTORS; d++)
      if (d < count) y[r * m->heads * m->value_dim + d] = lane_sum(sums[r][d]);
}

// Turns each head's mixed latent into its value.
void expand(const Expand *a, Part *part) {
  const ByHead *m = &a->matrix;
  _Alignas(64) float weights[TILE_VECTORS * rounded_up(m->rank, LANES)];
  memset(weights, 0, sizeof weights);
  FOR_MY_SHARE(head, m->heads, part)
    for (int64_t first = 0; first < a->rows; first += BATCH_ROWS_AT_ONCE)
      for (int64_t d = 0; d < m->value_dim; d += TILE_VECTORS) {
        const int64_t count = lesser(TILE_VECTORS, m->value_dim - d);
        const int64_t end = lesser(a->rows, first + BATCH_ROWS_AT_ONCE);
        widen_rows(weights, m, head, m->nope_dim + d, count);
        for (int64_t row = first; row < end; row += TILE_ROWS) {
          float *y = a->y + (row * m->heads + head) * m->value_dim + d;
          const float *mixed = a->mixed + (row * m->heads + head) * m->rank;
          WITH_ROWS(lesser(TILE_ROWS, end - row), expand_tile(ROWS, m, y, mixed, weights, count))
        }
      }
}
