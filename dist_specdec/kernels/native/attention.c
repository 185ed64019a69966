// Paged attention, with the kernels that feed it: RoPE, and writing K and V.
//
// Keys are taken in spans that start at fixed positions, a key's lane is its position modulo LANES,
// and a masked key adds exactly zero. So a query's sums do not depend on the queries in its tile.
//
// In a branching batch a tile shares the keys up to its queries' anchors. A query's other keys are
// on its path. They are read from their places, and enter the same sums at their positions.
#include <math.h>

#include "pages.h"
#include "team.h"

#define MAX_PATH 16  // `MAX_CHAIN` in config/options.py
#define PAGE_VECTORS (PAGE / LANES)
#define SPAN 256
#define MAX_DIM 512
#define MASKED -1e30f

typedef struct {
  Cache cache;
  float *queries;
  const float *qkv, *rotation, *q_norm, *k_norm;
  int64_t values_from_keys, value_norm;
  double eps, scale;
} Store;

// Norms and rotates each row's heads, writes K and V to the cache, and outputs scaled queries.
void store_kv(const Store *a, Part *part) {
  const Cache *c = &a->cache;
  const int64_t dim = c->dim, bytes = c->item_bytes;
  const int64_t to_values = a->values_from_keys ? 0 : c->kv_heads * dim;
  const int64_t width = (c->heads + c->kv_heads) * dim + to_values;
  float normed[MAX_DIM], turned[MAX_DIM];
  for (int64_t row = 0; row < c->rows; row++) {
    const float *qkv = a->qkv + row * width, *rotation = a->rotation + row * dim;
    FOR_MY_SHARE(head, c->heads, part) {
      const float *q = qkv + head * dim;
      if (a->q_norm) normalise(normed, q, a->q_norm, dim, a->eps), q = normed;
      rotate(a->queries + (row * c->heads + head) * dim, q, rotation, dim, a->scale);
    }
    FOR_MY_SHARE(head, c->kv_heads, part) {
      const float *k = qkv + (c->heads + head) * dim, *v = k + to_values;
      char *keys = keys_at(c, c->slots[row], c->places[row], head);
      const int64_t offset = c->places[row] % PAGE;
      if (a->k_norm) normalise(normed, k, a->k_norm, dim, a->eps), k = normed;
      rotate(turned, k, rotation, dim, 1);
      write_entries(keys + offset * bytes, PAGE, turned, dim, bytes);
      if (a->value_norm) normalise(normed, v, NULL, dim, a->eps), v = normed;
      write_entries(keys + (PAGE + offset) * dim * bytes, 1, v, dim, bytes);
    }
  }
}

typedef struct {
  Cache cache;
  float *y;
  const float *queries;
  const int32_t *horizons;        // in a branching batch, the anchors
  int64_t window, group, absent;  // absent: queries of the first KV head that other ranks hold
  const int32_t *paths;           // NULL unless the batch branches
  int64_t path_stride;
} Attend;

// The keys that a query sees past its anchor: `count` of them, from position `first` on.
typedef struct {
  int32_t first, count, places[MAX_PATH];
  float weights[MAX_PATH];  // scores, until their span has been weighed
} Path;

// Up to TILE_ROWS queries of one sequence that read one KV head.
typedef struct {
  const Cache *cache;
  int64_t slot, head, window;
  int64_t first, end;  // the positions of the keys that any query sees
  int64_t shared_end;  // past every horizon; only paths go on from here to `end`
  int32_t positions[TILE_ROWS], horizons[TILE_ROWS];
  int has_paths;
  Path paths[TILE_ROWS];
  const float *queries[TILE_ROWS];
  float *outputs[TILE_ROWS];
  _Alignas(64) float weights[TILE_ROWS][SPAN];
} Tile;

// A score is the sum of TILE_VECTORS chains, each of which takes every so-manyth dimension. This
// adds `chains` of them, from chain `first` on, to the scores of the page that starts at `key`.
INLINE void add_chains(const int bytes, const int rows, const int first, const int chains, Tile *t,
                       int64_t key, const char *page, const char *next) {
  const int64_t dim = t->cache->dim, half = PAGE * dim * bytes;
  Floats sums[TILE_ROWS][TILE_VECTORS][PAGE_VECTORS] = {0}, keys[PAGE_VECTORS];
  int64_t d = 0;
  do {
    if (first == 0) UNROLL for (int line = 0; line < TILE_VECTORS * PAGE * bytes; line += 64) {
      __builtin_prefetch(page + half + d * PAGE * bytes + line, 0, 3);
      __builtin_prefetch(next + d * PAGE * bytes + line, 0, 3);
    }
    UNROLL for (int i = 0; i < chains; i++) {
      UNROLL for (int v = 0; v < PAGE_VECTORS; v++)
        keys[v] = load_entries(bytes, page + ((d + first + i) * PAGE + v * LANES) * bytes);
      UNROLL for (int r = 0; r < rows; r++) {
        const Floats query = splat(t->queries[r][d + first + i]);
        UNROLL for (int v = 0; v < PAGE_VECTORS; v++)
          sums[r][i][v] = settled(fused(keys[v], query, sums[r][i][v]));
      }
    }
  } while ((d += TILE_VECTORS) < dim);
  UNROLL for (int r = 0; r < rows; r++)
    UNROLL for (int v = 0; v < PAGE_VECTORS; v++) {
      float *scores = &t->weights[r][key % SPAN + v * LANES];
      Floats sum = sums[r][0][v];
      if (first) sum += load(scores);
      UNROLL for (int i = 1; i < chains; i++) sum += sums[r][i][v];
      const Ints at = (int32_t)key + v * LANES + lane_numbers();
      const Ints visible = (at <= t->horizons[r]) & (t->positions[r] - at < (int32_t)t->window);
      if (first + chains == TILE_VECTORS) sum = choose(visible, sum, splat(MASKED));
      store(scores, sum);
    }
}

// Scores for the pages that hold the keys [from, to) of one span.
INLINE void score(const int bytes, const int rows, Tile *t, int64_t from, int64_t to, int64_t end) {
  // As many chains at once as there are registers for, or every add would await the last.
  const int chains = rows * PAGE_VECTORS <= TILE_ROWS ? TILE_VECTORS : TILE_VECTORS / PAGE_VECTORS;
  for (int64_t key = from / PAGE * PAGE; key < to; key += PAGE) {
    const char *page = keys_at(t->cache, t->slot, key, t->head);
    const char *next = keys_at(t->cache, t->slot, lesser(key + PAGE, end - 1), t->head);
    UNROLL for (int first = 0; first < TILE_VECTORS; first += chains)
      add_chains(bytes, rows, first, chains, t, key, page, next);
  }
}

// A function of its own: inlined beside the rest of a tile, its sums are spilled from registers.
static __attribute__((noinline)) void score_tile(int rows, Tile *t, int64_t from, int64_t to,
                                                 int64_t end) {
  if (t->cache->item_bytes == 4) WITH_ROWS(rows, score(4, ROWS, t, from, to, end))
  else if (t->cache->item_bytes == 2) WITH_ROWS(rows, score(2, ROWS, t, from, to, end))
  else WITH_ROWS(rows, score(1, ROWS, t, from, to, end))
}

// Turns one query's scores into weights; returns the factor that its earlier sums shrink by.
INLINE float weigh(float *scores, int64_t count, float *peak, Floats *total) {
  Floats peaks = splat(*peak);
  for (int64_t i = 0; i < count; i += LANES) peaks = maximum(peaks, load(scores + i));
  const float highest = lane_max(peaks), shrink = exponential(splat(*peak - highest))[0];
  Floats sum = *total * shrink;
  for (int64_t i = 0; i < count; i += LANES) {
    Floats scored = load(scores + i);
    Floats weight = choose(scored > MASKED, exponential(scored - highest), splat(0));
    store(scores + i, weight);
    sum += weight;
  }
  *peak = highest, *total = sum;
  return shrink;
}

// Adds the weighted values of keys [from, to) to `vectors` vectors of each output, from `d` on.
INLINE void mix(const int bytes, const int rows, const int vectors, Tile *t, const float *shrink,
                int64_t from, int64_t to, int64_t d) {
  const int64_t dim = t->cache->dim;
  Floats sums[TILE_ROWS][TILE_VECTORS];
  UNROLL for (int r = 0; r < rows; r++)
    UNROLL for (int v = 0; v < vectors; v++)
      sums[r][v] = load(t->outputs[r] + d + v * LANES) * shrink[r];
  for (uint64_t key = from; key < to;) {
    const char *values = keys_at(t->cache, t->slot, key, t->head) + (PAGE * dim + d) * bytes;
    for (uint64_t stop = lesser(to, key / PAGE * PAGE + PAGE); key < stop; key++) {
      Floats value[TILE_VECTORS];
      UNROLL for (int v = 0; v < vectors; v++)
        value[v] = load_entries(bytes, values + (key % PAGE * dim + v * LANES) * bytes);
      UNROLL for (int r = 0; r < rows; r++) {
        Floats weight = splat(t->weights[r][key % SPAN]);
        UNROLL for (int v = 0; v < vectors; v++) sums[r][v] = fused(weight, value[v], sums[r][v]);
      }
    }
  }
  UNROLL for (int r = 0; r < rows; r++)
    UNROLL for (int v = 0; v < vectors; v++) store(t->outputs[r] + d + v * LANES, sums[r][v]);
}

// Scores the keys on the tile's paths. A score is the same in any lane, so the pages that hold them
// are scored whole, for all queries at once, and each query picks out its own.
static void score_paths(int rows, Tile *t) {
  int32_t horizons[TILE_ROWS], picked[TILE_ROWS] = {0};
  for (int r = 0; r < rows; r++) horizons[r] = t->horizons[r], t->horizons[r] = INT32_MAX;
  for (;;) {
    int64_t place = INT32_MAX;  // the first that is still to be picked
    for (int r = 0; r < rows; r++)
      if (picked[r] < t->paths[r].count) place = lesser(place, t->paths[r].places[picked[r]]);
    if (place == INT32_MAX) break;
    score_tile(rows, t, place, place + 1, place + 1);
    for (int r = 0; r < rows; r++) {
      Path *path = &t->paths[r];
      for (; picked[r] < path->count && path->places[picked[r]] / PAGE == place / PAGE; picked[r]++)
        path->weights[picked[r]] = t->weights[r][path->places[picked[r]] % SPAN];
    }
  }
  memcpy(t->horizons, horizons, rows * sizeof *horizons);
}

// Loops `i` over the keys of a path whose positions are in [from, to).
#define FOR_PATH_KEYS(i, path, from, to)              \
  for (int64_t i = greater(0, (from) - (path)->first); \
       i < lesser((path)->count, (to) - (path)->first); i++)

// Puts the paths' scores among those of a span, at their positions.
static void insert_path_scores(int rows, Tile *t, int64_t from, int64_t to) {
  for (int r = 0; r < rows; r++) {
    const Path *path = &t->paths[r];
    FOR_PATH_KEYS(i, path, from, to) t->weights[r][(path->first + i) % SPAN] = path->weights[i];
  }
}

// Takes the paths' weights back out of a span: the values stored at those positions are others'.
static void remove_path_weights(int rows, Tile *t, int64_t from, int64_t to) {
  for (int r = 0; r < rows; r++) {
    Path *path = &t->paths[r];
    FOR_PATH_KEYS(i, path, from, to) {
      float *weight = &t->weights[r][(path->first + i) % SPAN];
      path->weights[i] = *weight;
      *weight = 0;
    }
  }
}

// Continues the sums of `mix` along each query's path, within one span.
static void mix_paths(int rows, Tile *t, int64_t from, int64_t to) {
  const int64_t dim = t->cache->dim, bytes = t->cache->item_bytes;
  for (int r = 0; r < rows; r++) {
    const Path *path = &t->paths[r];
    float *output = t->outputs[r];
    FOR_PATH_KEYS(i, path, from, to) {
      const char *page = keys_at(t->cache, t->slot, path->places[i], t->head);
      const char *value = page + (PAGE + path->places[i] % PAGE) * dim * bytes;
      const Floats weight = splat(path->weights[i]);
      for (int64_t d = 0; d < dim; d += LANES)
        store(output + d, fused(weight, load_entries(bytes, value + d * bytes), load(output + d)));
    }
  }
}

// One tile's attention: an online softmax over its keys, a span at a time.
INLINE void attend_tile(const int bytes, const int rows, Tile *t) {
  const int64_t dim = t->cache->dim, end = t->end;
  float peaks[TILE_ROWS], shrink[TILE_ROWS];
  Floats totals[TILE_ROWS] = {0};
  for (int r = 0; r < rows; r++) peaks[r] = MASKED, memset(t->outputs[r], 0, 4 * dim);
  if (t->has_paths) score_paths(rows, t);
  for (int64_t from = t->first, to; from < end; from = to) {
    to = lesser(end, from / SPAN * SPAN + SPAN);
    score_tile(rows, t, from, to, end);
    if (t->has_paths) insert_path_scores(rows, t, from, to);
    const int64_t aligned = from / LANES * LANES;
    for (int r = 0; r < rows; r++)
      shrink[r] = weigh(&t->weights[r][aligned % SPAN], to - aligned, &peaks[r], &totals[r]);
    if (t->has_paths) remove_path_weights(rows, t, from, to);
    const int64_t shared_to = lesser(to, t->shared_end);
    int64_t d = 0;
    for (; d + TILE_VECTORS * LANES <= dim; d += TILE_VECTORS * LANES)
      mix(bytes, rows, TILE_VECTORS, t, shrink, from, shared_to, d);
    for (; d < dim; d += LANES) mix(bytes, rows, 1, t, shrink, from, shared_to, d);
    if (t->has_paths) mix_paths(rows, t, from, to);
  }
  for (int r = 0; r < rows; r++) {
    const float scale = 1 / lane_sum(totals[r]);
    for (int64_t d = 0; d < dim; d += LANES)
      store(t->outputs[r] + d, load(t->outputs[r] + d) * scale);
  }
}

// Makes the keys that the batch's `row` sees those of a tile's query `i`.
static void add_keys(Tile *t, int64_t i, const Attend *a, int64_t row) {
  const int64_t position = a->cache.positions[row], horizon = a->horizons[row];
  const int64_t oldest = greater(0, position - a->window + 1);
  t->positions[i] = position, t->horizons[i] = horizon;
  t->first = lesser(t->first, oldest);
  t->shared_end = greater(t->shared_end, horizon + 1);
  t->end = greater(t->end, (a->paths ? position : horizon) + 1);

  Path *path = &t->paths[i];
  path->first = greater(oldest, horizon + 1);
  path->count = a->paths ? position + 1 - path->first : 0;
  for (int64_t key = 0; key < path->count; key++)
    path->places[key] = a->paths[(path->first + key - horizon - 1) * a->path_stride + row];
  t->has_paths |= path->count > 0;
}

// Attends for this part's tiles of some rows of one sequence. `tiles` counts those of all parts.
static void attend_rows(const Attend *a, Part *part, int64_t *tiles, int64_t kv_head, int64_t row,
                        int64_t rows) {
  const Cache *c = &a->cache;
  const int64_t first = greater(0, kv_head * a->group - a->absent);
  const int64_t heads = lesser(c->heads, (kv_head + 1) * a->group - a->absent) - first;
  Tile t;
  t.cache = c, t.slot = c->slots[row], t.head = kv_head, t.window = a->window;
  for (int64_t done = 0; done < rows * heads; done += TILE_ROWS) {
    if ((*tiles)++ % part->count != part->index) continue;
    const int64_t count = lesser(TILE_ROWS, rows * heads - done);
    t.first = INT32_MAX, t.end = t.shared_end = t.has_paths = 0;
    for (int64_t i = 0; i < count; i++) {
      const int64_t own_row = row + (done + i) / heads;
      const int64_t offset = (own_row * c->heads + first + (done + i) % heads) * c->dim;
      add_keys(&t, i, a, own_row);
      t.queries[i] = a->queries + offset, t.outputs[i] = a->y + offset;
    }
    if (c->item_bytes == 4) WITH_ROWS(count, attend_tile(4, ROWS, &t))
    else if (c->item_bytes == 2) WITH_ROWS(count, attend_tile(2, ROWS, &t))
    else WITH_ROWS(count, attend_tile(1, ROWS, &t))
  }
}

// Attention over the cache. Its tiles are dealt to the parts in turn.
void attend(const Attend *a, Part *part) {
  const Cache *c = &a->cache;
  int64_t tiles = 0;
  for (int64_t head = 0; head < c->kv_heads; head++)
    for (int64_t row = 0, rows; row < c->rows; row += rows) {
      for (rows = 1; row + rows < c->rows && c->slots[row + rows] == c->slots[row];) rows++;
      attend_rows(a, part, &tiles, head, row, rows);
    }
}

typedef struct {
  float *y;
  const int32_t *positions;
  const float *frequencies;
  int64_t rows, pairs;
  double scale;
} Rotation;

// RoPE's table for the given positions: y is [rows, cos | sin].
void rotation(const Rotation *a, Part *part) {
  FOR_MY_SHARE(row, a->rows, part) {
    float *y = a->y + 2 * row * a->pairs;
    for (int64_t i = 0; i < a->pairs; i++) {
      float angle = a->positions[row] * a->frequencies[i];
      y[i] = cosf(angle) * a->scale, y[a->pairs + i] = sinf(angle) * a->scale;
    }
  }
}
