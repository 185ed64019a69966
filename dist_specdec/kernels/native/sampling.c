// The sampler: from rows of logits to tokens, and from tokens to tallies. See kernels/sampling.py.
#include "picking.h"
#include "team.h"
#include "tree.h"

typedef struct {
  const int32_t *tokens, *parents;
  const Settings *settings;
  int32_t *tallies;  // [slots, vocab]
  int64_t vocab;
} Tree;

// What `SamplingKernels.sample` or `best` returns, and for which nodes.
typedef struct {
  void *values;  // for each row, an int32 token if `count` is 1, and otherwise its `Choices`
  const int32_t *nodes;  // NULL stands for 0, 1, ...
  int64_t rows, count;
} Picks;

typedef struct {
  Tree tree;
  Picks picks;
  int64_t *keys;  // [rows, count], holding ids, for other ranks; may be NULL
  int64_t *scratch;  // [parts, 2 x width]: top-k's keys, and then two rows of floats
  const float *logits;
  const int64_t *ids;
  const float *biases;  // [slots, vocab]; may be NULL
  const uint32_t *masks;
  int64_t mask_words, width;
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

// The row after the node's bias. It is in `sums`, unless there is none.
static Row biased(float *sums, Row row, const Sample *a, const Settings *s) {
  if (!a->biases || !s->biased) return row;
  const float *biases = a->biases + s->slot * a->tree.vocab;
  for (int64_t i = 0; i < row.width; i++) sums[i] = row.scores[i] + biases[row.ids[i]];
  row.scores = sums;
  return row;
}

// The row after all else that comes before truncation. It is in `scores`, unless nothing applies.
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

INLINE int32_t node_of(const Picks *picks, int64_t row) {
  return picks->nodes ? picks->nodes[row] : row;
}

// Writes one row of the result, from its leaders' keys, which hold ids.
static void write_picks(const Picks *picks, int64_t row, const int64_t *keys, const Tree *tree) {
  if (picks->count == 1) {
    ((int32_t *)picks->values)[row] = key_index(keys[0]);
    return;
  }
  const float temperature = tree->settings[node_of(picks, row)].temperature;
  Choices *choices = (Choices *)picks->values + row;
  for (int place = 0; place < CHOICES; place++) {
    const float score = key_score(keys[place]) * (temperature != 0 ? temperature : 1);
    choices->scores[place] = score;
    choices->ids[place] = score == -INFINITY ? NO_DRAFT : key_index(keys[place]);
  }
}

// Each row's picks among these columns, which must be all of them if a node truncates.
void sample(const Sample *a, Part *part) {
  int64_t *scratch = a->scratch + part->index * 2 * a->width, keys[CHOICES];
  float *scores = (float *)(scratch + a->width), *sums = scores + a->width;
  const Leaders leaders = {keys, a->picks.count};
  FOR_MY_SHARE(r, a->picks.rows, part) {
    const int32_t node = node_of(&a->picks, r);
    const Settings *s = a->tree.settings + node;
    const Row logits = {a->logits + r * a->width, a->ids, a->width};
    const Row row = adjusted(scores, biased(sums, logits, a, s), a, node);
    if (s->temperature == 0) find_leaders(leaders, row);
    else if (s->top_k || s->top_p < 1 || s->min_p > 0)
      find_truncated_leaders(leaders, row, s, scratch);
    else find_noisy_leaders(leaders, row, s->stream, least_key(-INFINITY));
    for (int64_t place = 0; place < leaders.count; place++)
      keys[place] = sort_key(key_score(keys[place]), a->ids[key_index(keys[place])]);
    write_picks(&a->picks, r, keys, &a->tree);
    if (a->keys) memcpy(a->keys + r * leaders.count, keys, 8 * leaders.count);
  }
}

typedef struct {
  Tree tree;
  Picks picks;
  const int64_t *keys;  // [ranks, rows, count]
  int64_t ranks;
} BestOfRanks;

// Each row's picks, from every rank's leaders.
void best_of_ranks(const BestOfRanks *a, Part *part) {
  int64_t keys[CHOICES];
  const Leaders leaders = {keys, a->picks.count};
  FOR_MY_SHARE(row, a->picks.rows, part) {
    start_leaders(leaders, INT64_MIN);
    for (int64_t rank = 0; rank < a->ranks; rank++)
      for (int64_t place = 0; place < leaders.count; place++)
        offer(leaders, a->keys[(rank * a->picks.rows + row) * leaders.count + place]);
    write_picks(&a->picks, row, keys, &a->tree);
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
