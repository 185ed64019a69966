// DeepSeek-V3.2's indexer: the keys with the best scores, for each row.
//
// A row's positions are cut into pieces for the threads. One kernel finds each piece's best keys,
// and another the best among those. Sort keys never tie, so the cuts change nothing.
#include <math.h>

#include "keys.h"
#include "latent.h"

#define NO_KEY INT64_MIN

// The greatest of the keys that have been offered, and some others, in the order of their offers.
typedef struct {
  int64_t *keys;  // room for 4 x wanted: half to hold keys, and half to select among them
  int64_t wanted, held, to_beat;
} Shortlist;

// Drops all but the `wanted` greatest.
static void prune(Shortlist *list) {
  if (list->held <= list->wanted) return;
  int64_t *copy = memcpy(list->keys + 2 * list->wanted, list->keys, 8 * list->held), kept = 0;
  list->to_beat = keep_greatest(copy, list->held, list->wanted);
  for (int64_t i = 0; i < list->held; i++)
    if (list->keys[i] >= list->to_beat) list->keys[kept++] = list->keys[i];
  list->held = kept;
}

INLINE void consider(Shortlist *list, int64_t key) {
  if (key <= list->to_beat) return;
  list->keys[list->held++] = key;
  if (list->held == 2 * list->wanted) prune(list);
}

typedef struct {
  int64_t *candidates;  // [rows, pieces, wanted]: sort keys by position, and then NO_KEY
  int64_t *room;        // [parts, 4 x wanted]
  int64_t pieces, wanted;
} Selection;

INLINE Shortlist shortlist(const Selection *s, const Part *part) {
  return (Shortlist){s->room + part->index * 4 * s->wanted, s->wanted, 0, NO_KEY};
}

typedef struct {
  Entries entries;
  Selection selection;
  const float *queries, *weights, *rotation;
  int64_t heads, dim, rope_dim;
} ScoreKeys;

// Offers a row's positions [from, to) to the list. Each head has a lane.
static void score_piece(const ScoreKeys *a, Shortlist *list, int64_t row, int64_t from,
                        int64_t to) {
  const Entries *e = &a->entries;
  const int64_t dim = a->dim, lanes = rounded_up(a->heads, LANES), stride = rounded_up(dim, LANES);
  const int64_t bytes = e->item_bytes, offset = (e->width - dim) * bytes;
  _Alignas(64) float queries[dim * lanes], keys[KEYS_AT_ONCE * stride], dots[KEYS_AT_ONCE * lanes];
  float query[dim];
  memset(queries, 0, sizeof queries);
  for (int64_t h = 0; h < a->heads; h++) {
    memcpy(query, a->queries + (row * a->heads + h) * dim, sizeof query);
    rotate(query, query, a->rotation + row * a->rope_dim, a->rope_dim, 1);
    for (int64_t d = 0; d < dim; d++) queries[d * lanes + h] = query[d];
  }
  for (int64_t first = from; first < to; first += KEYS_AT_ONCE) {
    const int64_t count = lesser(KEYS_AT_ONCE, to - first);
    for (int64_t k = 0; k < count; k++) {
      const char *later = entry_seen(e, row, lesser(first + k + KEYS_AHEAD, to - 1)) + offset;
      for (int64_t line = 0; line < dim * bytes; line += 64) __builtin_prefetch(later + line);
      widen_entries(keys + k * stride, entry_seen(e, row, first + k) + offset, dim, bytes);
    }
    memset(dots, 0, sizeof dots);
    add_products(dots, (Scalars){keys, stride, 1}, queries, count, dim, lanes);
    for (int64_t k = 0; k < count; k++) {
      Floats sum = {0};
      for (int64_t h = 0; h < lanes; h += LANES) {
        const Floats weights = load_up_to(a->weights + row * a->heads + h, a->heads - h);
        sum = fused(weights, maximum(splat(0), load(dots + k * lanes + h)), sum);
      }
      const float score = lane_sum(sum);
      consider(list, sort_key(isnan(score) ? -INFINITY : score, first + k));
    }
  }
}

// Fills in `candidates`. Pieces are dealt to the parts in turn, since later rows have more keys.
void score_keys(const ScoreKeys *a, Part *part) {
  const Selection *s = &a->selection;
  for (int64_t i = part->index; i < a->entries.rows * s->pieces; i += part->count) {
    const int64_t row = i / s->pieces, piece = i % s->pieces, keys = a->entries.positions[row] + 1;
    if (keys <= s->wanted) continue;
    Shortlist list = shortlist(s, part);
    score_piece(a, &list, row, keys * piece / s->pieces, keys * (piece + 1) / s->pieces);
    prune(&list);
    for (int64_t k = 0; k < s->wanted; k++)
      s->candidates[i * s->wanted + k] = k < list.held ? list.keys[k] : NO_KEY;
  }
}

typedef struct {
  Selection selection;
  int32_t *chosen;
  const int32_t *positions;
  int64_t rows;
} ChooseKeys;

// Each row's best positions, ascending. A row with no more than are wanted takes all, unscored.
void choose_keys(const ChooseKeys *a, Part *part) {
  const Selection *s = &a->selection;
  const int64_t candidates = s->pieces * s->wanted;
  FOR_MY_SHARE(row, a->rows, part) {
    int32_t *chosen = a->chosen + row * s->wanted;
    if (a->positions[row] < s->wanted) {
      for (int64_t k = 0; k <= a->positions[row]; k++) chosen[k] = k;
      continue;
    }
    Shortlist list = shortlist(s, part);
    for (int64_t k = 0; k < candidates; k++) consider(&list, s->candidates[row * candidates + k]);
    prune(&list);
    for (int64_t k = 0; k < s->wanted; k++) chosen[k] = key_index(list.keys[k]);
  }
}
