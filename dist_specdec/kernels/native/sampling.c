// The sampler: from rows of logits to tokens, and from tokens to tallies. See kernels/sampling.py.
#include "picking.h"
#include "team.h"

// These two, and `Settings`, are kernels/tree.py's.
enum { NO_PARENT = -1, NO_MASK = -1 };
enum { BANNED = 2, IN_OUTPUT = 4 };

typedef struct {
  uint64_t stream;
  double top_p, min_p;
  float temperature, repetition_penalty, presence_penalty, frequency_penalty;
  int32_t top_k, slot, bans, mask;
  int64_t position;
} Settings;

typedef struct {
  const int32_t *tokens, *parents;
  const Settings *settings;
  int32_t *tallies;  // [slots, vocab]
  int64_t vocab;
} Tree;

typedef struct {
  Tree tree;
  int32_t *tokens;
  int64_t *keys;  // of each row's winner and its id, for other ranks; may be NULL
  int64_t *scratch;  // [parts, 2 x width]
  const float *logits;
  const int64_t *ids;
  const int32_t *nodes;  // NULL stands for 0, 1, ...
  const uint32_t *masks;
  int64_t mask_words, rows, width;
} Sample;

INLINE int penalises(const Settings *s) {
  return s->repetition_penalty != 1 || s->presence_penalty != 0 || s->frequency_penalty != 0;
}

INLINE float penalised(float score, int32_t tally, const Settings *s) {
  if (!(tally & ~BANNED)) return score;
  const int32_t output = tally / IN_OUTPUT;
  score = score > 0 ? score / s->repetition_penalty : score * s->repetition_penalty;
  return score - output * s->frequency_penalty - (output > 0) * s->presence_penalty;
}

// The column that holds `id`, or -1.
static int64_t column_of(int64_t id, const int64_t *ids, int64_t width) {
  int64_t low = 0;
  for (int64_t high = width; low < high;) {
    const int64_t middle = (low + high) / 2;
    if (ids[middle] < id) low = middle + 1;
    else high = middle;
  }
  return low < width && ids[low] == id ? low : -1;
}

// Writes a row's scores after the node's penalties and bans.
static void apply_tallies(float *scores, Row row, const Tree *tree, int32_t node) {
  const Settings *s = tree->settings + node;
  const int32_t *tallies = tree->tallies + s->slot * tree->vocab, *parents = tree->parents;
  const int32_t banned = s->bans ? BANNED : 0;
  memcpy(scores, row.scores, 4 * row.width);
  for (int64_t i = 0; i < row.width; i++) {
    const int32_t tally = tallies[row.ids[i]];
    if (__builtin_expect(tally, 0))
      scores[i] = tally & banned ? -INFINITY : penalised(scores[i], tally, s);
  }
  for (int32_t draft = node; parents[draft] != NO_PARENT; draft = parents[draft]) {
    const int64_t id = tree->tokens[draft], i = column_of(id, row.ids, row.width);
    if (i < 0 || tallies[id] & banned) continue;
    int32_t tally = tallies[id];
    for (int32_t other = node; parents[other] != NO_PARENT; other = parents[other])
      tally += IN_OUTPUT * (tree->tokens[other] == id);
    scores[i] = penalised(row.scores[i], tally, s);
  }
}

// The row after all that comes before truncation. It is in `scores`, unless nothing applies.
static Row adjusted(float *scores, Row row, const Sample *a, int32_t node) {
  const Settings *s = a->tree.settings + node;
  if (penalises(s) || s->bans) {
    apply_tallies(scores, row, &a->tree, node);
    row.scores = scores;
  }
  if (a->masks && s->mask != NO_MASK) {
    const uint32_t *mask = a->masks + s->mask * a->mask_words;
    for (int64_t i = 0; i < row.width; i++) {
      const float choices[] = {-INFINITY, row.scores[i]};  // a branch would be mispredicted
      scores[i] = choices[mask[row.ids[i] >> 5] >> (row.ids[i] & 31) & 1];
    }
    row.scores = scores;
  }
  const float temperature = s->temperature;
  if (temperature != 0) {
    for (int64_t i = 0; i < row.width; i += LANES)  // the maximum turns NaN into -inf
      store_up_to(scores + i, maximum(scores_at(row, i) / temperature, splat(-INFINITY)),
                  row.width - i);
    row.scores = scores;
  }
  return row;
}

// Each row's token among these columns, which must be all of them if a node truncates.
void sample(const Sample *a, Part *part) {
  int64_t *scratch = a->scratch + part->index * 2 * a->width;
  FOR_MY_SHARE(r, a->rows, part) {
    const int32_t node = a->nodes ? a->nodes[r] : r;
    const Settings *s = a->tree.settings + node;
    const Row logits = {a->logits + r * a->width, a->ids, a->width};
    const Row row = adjusted((float *)(scratch + a->width), logits, a, node);
    int64_t key;
    if (s->temperature == 0) key = argmax(row);
    else if (s->top_k || s->top_p < 1 || s->min_p > 0)
      key = truncated_argmax(row, s->stream, s->top_k, s->top_p, s->min_p, scratch);
    else key = noisy_argmax(row, s->stream, least_key(-INFINITY));
    a->tokens[r] = a->ids[key_index(key)];
    if (a->keys) a->keys[r] = sort_key(key_score(key), a->tokens[r]);
  }
}

typedef struct {
  int32_t *tokens;
  const int64_t *keys;  // [ranks, rows]
  int64_t ranks, rows;
} BestOfRanks;

// Each row's token, from every rank's winner.
void best_of_ranks(const BestOfRanks *a, Part *part) {
  FOR_MY_SHARE(row, a->rows, part) {
    int64_t best = INT64_MIN;
    for (int64_t rank = 0; rank < a->ranks; rank++)
      best = greater(best, a->keys[rank * a->rows + row]);
    a->tokens[row] = key_index(best);
  }
}

typedef struct {
  Tree tree;
  const int32_t *chosen;
  int64_t nodes;
} Accept;

// Tallies the token chosen after each root and each accepted draft. Runs on one thread.
void tally_accepted(const Accept *a, Part *part) {
  const Tree *tree = &a->tree;
  for (int64_t node = 0; node < a->nodes; node++) {
    const Settings *s = tree->settings + node;
    int64_t above = node;  // climbs to the root, unless a draft on the way was rejected
    while (tree->parents[above] != NO_PARENT &&
           tree->tokens[above] == a->chosen[tree->parents[above]])
      above = tree->parents[above];
    if (tree->parents[above] == NO_PARENT && penalises(s))
      tree->tallies[s->slot * tree->vocab + a->chosen[node]] += IN_OUTPUT;
  }
}
