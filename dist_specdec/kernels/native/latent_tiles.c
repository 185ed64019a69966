// The two functions that latent.h declares.
#include "latent.h"

#define NARROW_TILE_ROWS 8  // a tile of one vector needs so many sums, or each would await the last

INLINE void widen_as(const int bytes, float *y, const char *x, int64_t n) {
  int64_t i = 0;
  for (; i + LANES <= n; i += LANES) store(y + i, load_entries(bytes, x + i * bytes));
  if (i == n) return;
  char end[4 * LANES] = {0};
  memcpy(end, x + i * bytes, (n - i) * bytes);
  store(y + i, load_entries(bytes, end));
}

void widen_entries(float *y, const char *x, int64_t n, int64_t item_bytes) {
  if (item_bytes == 4) widen_as(4, y, x, n);
  else if (item_bytes == 2) widen_as(2, y, x, n);
  else widen_as(1, y, x, n);
}

INLINE void add_tile(const int rows, const int vectors, float *y, Scalars a, const float *b,
                     int64_t depth, int64_t width) {
  Floats sums[NARROW_TILE_ROWS][TILE_VECTORS], factors[TILE_VECTORS];
  UNROLL for (int r = 0; r < rows; r++)
    UNROLL for (int v = 0; v < vectors; v++) sums[r][v] = load(y + r * width + v * LANES);
  ROLLED for (int64_t k = 0; k < depth; k++, a.values += a.column_stride, b += width) {
    UNROLL for (int v = 0; v < vectors; v++) factors[v] = load(b + v * LANES);
    UNROLL for (int r = 0; r < rows; r++) {
      const Floats scalar = splat(a.values[r * a.row_stride]);
      UNROLL for (int v = 0; v < vectors; v++)
        sums[r][v] = settled(fused(scalar, factors[v], sums[r][v]));
    }
  }
  UNROLL for (int r = 0; r < rows; r++)
    UNROLL for (int v = 0; v < vectors; v++) store(y + r * width + v * LANES, sums[r][v]);
}

// `add_products` for so many `vectors` of every row.
INLINE void add_columns(const int vectors, float *y, Scalars a, const float *b, int64_t rows,
                        int64_t depth, int64_t width) {
  for (int64_t done; rows > 0; rows -= done, y += done * width, a.values += done * a.row_stride) {
    const int is_narrow = vectors == 1 && rows >= NARROW_TILE_ROWS;
    done = is_narrow ? NARROW_TILE_ROWS : lesser(TILE_ROWS, rows);
    if (is_narrow) add_tile(NARROW_TILE_ROWS, 1, y, a, b, depth, width);
    else WITH_ROWS(done, add_tile(ROWS, vectors, y, a, b, depth, width))
  }
}

void add_products(float *y, Scalars a, const float *b, int64_t rows, int64_t depth, int64_t width) {
  int64_t i = 0;
  for (; i + TILE_VECTORS * LANES <= width; i += TILE_VECTORS * LANES)
    add_columns(TILE_VECTORS, y + i, a, b + i, rows, depth, width);
  if (TILE_VECTORS > 2 && i + 2 * LANES <= width)
    add_columns(2, y + i, a, b + i, rows, depth, width), i += 2 * LANES;
  if (i < width) add_columns(1, y + i, a, b + i, rows, depth, width);
}
