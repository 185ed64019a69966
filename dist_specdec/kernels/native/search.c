// The tree search: growing candidate drafts, choosing among them, and following the accepted ones.
// See kernels/search.py.
//
// Every rank must find the same tree. So each float operation here is one that IEEE 754 defines, in
// an order that neither the vector width nor the thread count changes.
#include <math.h>

#include "keys.h"
#include "team.h"
#include "tree.h"

#define LEAST_CHANCE 1e-30f  // kernels/search.py
#define LARGEST_GAP 20.0f  // confidence.py
#define MAX_CANDIDATES (1 + MAX_CHAIN * CHOICES + MAX_CHAIN)  // of one sequence, with its root

// These two are kernels/search.py's `FORK` and `Quota`.
typedef struct {
  int32_t first_parent, parents, first_child, children;
  float sharpness, miss, crowding;
} Fork;

typedef struct {
  int32_t root, grown, given, least, most;
} Quota;

typedef struct {
  int32_t *tokens, *parents;
  float *chances;
} Candidates;

// As `Calibration.chances` in confidence.py.
static void calibrate(float *chances, const float *scores, const Fork *fork) {
  const float best = scores[0];
  if (!isfinite(best)) {
    memset(chances, 0, 4 * CHOICES);
    return;
  }
  Floats exponents = {0};
  float gap = 0;
  for (int choice = 0; choice < CHOICES; choice++) {
    gap = scores[choice] > best ? 0 : best - scores[choice];
    exponents[choice] = -fork->sharpness * gap;
  }
  const float last_gap = gap < LARGEST_GAP ? gap : LARGEST_GAP;  // a NaN is the largest too
  const Floats weights = exponential(exponents);
  float total = exponential(splat(fork->miss - fork->crowding * last_gap))[0];
  for (int choice = 0; choice < CHOICES; choice++) {
    chances[choice] = scores[choice] > -INFINITY ? weights[choice] : 0;
    total += chances[choice];
  }
  for (int choice = 0; choice < CHOICES; choice++) chances[choice] /= total;
}

typedef struct {
  Candidates candidates;
  const Choices *choices;
  const Fork *forks;
  int64_t sequences;
} Extend;

// Fills in each fork's children, from the likeliest choices of its parents.
void extend_forks(const Extend *a, Part *part) {
  const Candidates *c = &a->candidates;
  FOR_MY_SHARE(sequence, a->sequences, part) {
    const Fork *fork = a->forks + sequence;
    int64_t keys[CHOICES];  // an index is the parent's number in the fork x CHOICES + the choice
    const Leaders leaders = {keys, CHOICES};
    start_leaders(leaders, sort_key(0, 0));
    for (int64_t i = 0; i < fork->parents; i++) {
      const int64_t parent = fork->first_parent + i;
      if (c->chances[parent] == 0) continue;
      float own[CHOICES];
      calibrate(own, a->choices[parent].scores, fork);
      for (int choice = 0; choice < CHOICES; choice++) {
        const float chance = c->chances[parent] * own[choice];
        if (chance >= LEAST_CHANCE) offer(leaders, sort_key(chance, i * CHOICES + choice));
      }
    }
    for (int64_t i = 0; i < fork->children; i++) {
      const int64_t child = fork->first_child + i, index = key_index(keys[i]);
      const int64_t parent = fork->first_parent + index / CHOICES;
      c->chances[child] = key_score(keys[i]);
      c->tokens[child] = c->chances[child] > 0 ? a->choices[parent].ids[index % CHOICES] : NO_DRAFT;
      c->parents[child] = parent;
    }
  }
}

// As `graft` in best_first.py.
static void graft(const Candidates *c, const Quota *quota) {
  const int32_t first_given = quota->root + 1 + quota->grown;
  int32_t parent = quota->root;
  float chance = c->chances[parent];
  for (int32_t node = first_given; node < first_given + quota->given; node++) {
    const int32_t token = c->tokens[node];
    if (token == NO_DRAFT || !(c->chances[node] >= LEAST_CHANCE)) chance = 0;
    else if (c->chances[node] < chance) chance = c->chances[node];
    int32_t twin = node;
    for (int32_t grown = parent + 1; token != NO_DRAFT && grown < first_given; grown++)
      if (c->parents[grown] == parent && c->tokens[grown] == token) twin = grown;
    c->parents[node] = parent;
    c->chances[node] = twin == node ? chance : 0;
    if (twin != node) c->tokens[node] = NO_DRAFT;
    if (chance > c->chances[twin]) c->chances[twin] = chance;
    parent = twin;
  }
}

typedef struct {
  Candidates candidates;
  const Quota *quotas;
  int64_t (*ranked)[MAX_TREE];  // the keys of each sequence's `most` best drafts, best first
  int64_t sequences;
} Rank;

// Grafts each sequence's given chain, and ranks its drafts. A key's index is its candidate.
void rank_drafts(const Rank *a, Part *part) {
  FOR_MY_SHARE(sequence, a->sequences, part) {
    const Quota *quota = a->quotas + sequence;
    graft(&a->candidates, quota);
    if (quota->most == 0) continue;
    const Leaders leaders = {a->ranked[sequence], quota->most};
    start_leaders(leaders, INT64_MIN);
    for (int64_t node = quota->root + 1; node <= quota->root + quota->grown + quota->given; node++)
      offer(leaders, sort_key(a->candidates.chances[node], node));
  }
}

typedef struct {
  Rank rank;
  int32_t *origins, *parents;  // [nodes]
  int64_t *scratch;  // [sequences x MAX_TREE]
  const int32_t *budget;
  int64_t nodes, last_candidate;
} Share;

// The key with which a sequence's draft of some rank contends with the whole batch's.
INLINE int64_t contender(const Rank *rank, int64_t sequence, int64_t place) {
  return sort_key(key_score(rank->ranked[sequence][place]), sequence * MAX_TREE + place);
}

// The least `contender` that the budget has room for.
static int64_t least_admitted(const Share *a) {
  int64_t count = 0, spare = *a->budget;
  for (int64_t sequence = 0; sequence < a->rank.sequences; sequence++) {
    const Quota *quota = a->rank.quotas + sequence;
    spare -= quota->least;
    for (int64_t place = quota->least; place < quota->most; place++)
      a->scratch[count++] = contender(&a->rank, sequence, place);
  }
  if (spare <= 0) return INT64_MAX;
  return spare >= count ? INT64_MIN : keep_greatest(a->scratch, count, spare);
}

// Shares out the budget, and writes the tree to verify. Runs on one thread.
void share_budget(const Share *a, Part *part) {
  const Rank *rank = &a->rank;
  const int64_t admitted = least_admitted(a);
  int64_t next = 0;
  for (int64_t sequence = 0; sequence < rank->sequences && next < a->nodes; sequence++) {
    const Quota *quota = rank->quotas + sequence;
    const int64_t root = next++;
    a->origins[root] = quota->root;
    a->parents[root] = NO_PARENT;
    uint8_t offsets[MAX_CANDIDATES] = {0};  // of each candidate's node from the root's
    for (int64_t place = 0; place < quota->most && next < a->nodes; place++) {
      if (place >= quota->least && contender(rank, sequence, place) < admitted) break;
      const int64_t draft = key_index(rank->ranked[sequence][place]), node = next++;
      offsets[draft - quota->root] = node - root;
      a->origins[node] = draft;
      a->parents[node] = root + offsets[rank->candidates.parents[draft] - quota->root];
    }
  }
  for (; next < a->nodes; next++) {
    a->origins[next] = a->last_candidate;
    a->parents[next] = NO_PARENT;
  }
}

// The fields of a branching batch, as in kernels/batch.py.
enum { TOKENS, POSITIONS, SLOTS, HORIZONS, ANCHORS, PLACES, PATHS, FIELDS = PATHS + MAX_CHAIN };

typedef struct {
  int32_t *batch;  // [FIELDS, stride]
  const int32_t *tokens, *parents;
  const Settings *settings;
  const int32_t *nodes, *rows;  // a list that is NULL stands for 0, 1, ...
  int64_t count, stride, lookahead;
} PlaceNodes;

// Writes the batch's rows that read some nodes.
void place_nodes(const PlaceNodes *a, Part *part) {
  FOR_MY_SHARE(i, a->count, part) {
    const int64_t node = a->nodes ? a->nodes[i] : i, row = a->rows ? a->rows[i] : i;
    if (row < 0) continue;
    int64_t root = node, depth = 0;
    for (; a->parents[root] != NO_PARENT && depth < MAX_CHAIN; root = a->parents[root]) depth++;
    const int64_t anchor = greater(0, a->settings[root].position - a->lookahead);
    int32_t fields[FIELDS] = {
        [TOKENS] = a->tokens[node], [POSITIONS] = anchor + depth, [SLOTS] = a->settings[root].slot,
        [HORIZONS] = anchor + depth, [ANCHORS] = anchor, [PLACES] = anchor + node - root,
    };
    for (int64_t draft = node; depth > 0; draft = a->parents[draft])
      fields[PATHS + --depth] = anchor + draft - root;
    for (int field = 0; field < FIELDS; field++) a->batch[field * a->stride + row] = fields[field];
  }
}

typedef struct {
  int32_t (*paths)[1 + MAX_CHAIN];
  const int32_t *tokens, *parents, *chosen;
  const int32_t *rows;  // NULL stands for 0, 1, ...
  int64_t nodes, sequences;
} AcceptedPaths;

// Writes each sequence's root and accepted drafts, by depth. Runs on one thread.
void accepted_paths(const AcceptedPaths *a, Part *part) {
  memset(a->paths, -1, a->sequences * sizeof *a->paths);
  int64_t sequence = -1, depth = 0, last = 0;
  for (int64_t node = 0; node < a->nodes; node++) {
    if (a->parents[node] == NO_PARENT) {
      if (++sequence == a->sequences) return;
      depth = 0;
    } else if (a->parents[node] == last && a->tokens[node] == a->chosen[last]) {
      if (++depth > MAX_CHAIN) continue;
    } else {
      continue;
    }
    a->paths[sequence][depth] = a->rows ? a->rows[node] : node;
    last = node;
  }
}
