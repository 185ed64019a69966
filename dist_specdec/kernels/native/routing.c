// Choosing each row's experts, and sorting the pairs of rows and experts by the experts' slots.
#include "pairs.h"
#include "team.h"

#define SCORED_AT_ONCE 4   // experts, so that a sum need not wait for its own last product
#define TICKETS 256        // as in kernels/experts.py
#define TICKET_STRIDE 159  // likewise

const int64_t most_run_pairs = MOST_RUN_PAIRS;

typedef struct {
  float *logits;  // [rows, experts]
  const float *x, *matrix;
  int64_t rows, inputs, experts;
} Scoring;

// logits = x times the router's transpose. Parts share the experts. Each sum is taken by lane.
void score_experts(const Scoring *a, Part *part) {
  const int64_t inputs = a->inputs;
  FOR_MY_SHARE(block, (a->experts + SCORED_AT_ONCE - 1) / SCORED_AT_ONCE, part) {
    int64_t experts[SCORED_AT_ONCE];  // a short block repeats its last
    for (int e = 0; e < SCORED_AT_ONCE; e++)
      experts[e] = lesser(block * SCORED_AT_ONCE + e, a->experts - 1);
    for (int64_t row = 0; row < a->rows; row++) {
      Floats sums[SCORED_AT_ONCE] = {0};
      for (int64_t i = 0; i < inputs; i += LANES) {
        const Floats x = load_up_to(a->x + row * inputs + i, inputs - i);
        UNROLL for (int e = 0; e < SCORED_AT_ONCE; e++) {
          const float *weights = a->matrix + experts[e] * inputs + i;
          if (!row) __builtin_prefetch(weights + SCORED_AT_ONCE * inputs, 0, 2);
          sums[e] = fused(x, load_up_to(weights, inputs - i), sums[e]);
        }
      }
      for (int e = 0; e < SCORED_AT_ONCE; e++)
        a->logits[row * a->experts + experts[e]] = lane_sum(sums[e]);
    }
  }
}

// The fields after the sizes are those of `ExpertsShape`.
typedef struct {
  int32_t *choices;  // [rows, chosen]
  float *weights;    // likewise
  const float *logits, *bias, *scales;
  int64_t rows, experts, chosen, softmax, groups, chosen_groups, renormalise;
  double scale;
} Choosing;

static void sigmoid(float *y, const float *x, int64_t count) {
  for (int64_t i = 0; i < count; i += LANES)
    store_up_to(y + i, 1 / (1 + exponential(-load_up_to(x + i, count - i))), count - i);
}

static void softmax(float *y, const float *x, int64_t count) {
  float greatest = x[0];
  for (int64_t i = 1; i < count; i++) greatest = x[i] > greatest ? x[i] : greatest;
  for (int64_t i = 0; i < count; i += LANES)
    store_up_to(y + i, exponential(load_up_to(x + i, count - i) - greatest), count - i);
  double total = 0;
  for (int64_t i = 0; i < count; i++) total += y[i];
  for (int64_t i = 0; i < count; i++) y[i] /= total;
}

// The first of the greatest values that are not yet `taken`, which it then is.
static int64_t take_best(const float *values, char *taken, int64_t count) {
  int64_t best = 0;
  while (taken[best]) best++;
  float greatest = values[best];
  for (int64_t i = best + 1; i < count; i++)
    if (values[i] > greatest && !taken[i]) best = i, greatest = values[i];
  taken[best] = 1;
  return best;
}

// Marks as `taken` the experts outside the groups whose best two have the most merit.
static void drop_groups(const Choosing *a, const float *merits, char *taken) {
  const int64_t size = a->experts / a->groups;
  float totals[a->groups];
  char kept[a->groups];
  for (int64_t group = 0; group < a->groups; group++) {
    const float *members = merits + group * size;
    totals[group] = kept[group] = 0;
    for (int64_t n = lesser(2, size); n; n--)
      totals[group] += members[take_best(members, taken + group * size, size)];
  }
  for (int64_t n = a->chosen_groups; n; n--) take_best(totals, kept, a->groups);
  for (int64_t group = 0; group < a->groups; group++)
    memset(taken + group * size, !kept[group], size);
}

// Each row's experts, best first, and their weights.
void choose_experts(const Choosing *a, Part *part) {
  const int64_t experts = a->experts;
  float scores[experts], merits[experts];
  char taken[experts];
  FOR_MY_SHARE(row, a->rows, part) {
    (a->softmax ? softmax : sigmoid)(scores, a->logits + row * experts, experts);
    for (int64_t e = 0; e < experts; e++) merits[e] = a->bias ? scores[e] + a->bias[e] : scores[e];
    memset(taken, 0, experts);
    if (a->chosen_groups < a->groups) drop_groups(a, merits, taken);
    int32_t *choices = a->choices + row * a->chosen;
    double total = 0;
    for (int64_t n = 0; n < a->chosen; n++) {
      choices[n] = take_best(merits, taken, experts);
      total += scores[choices[n]];
    }
    for (int64_t n = 0; n < a->chosen; n++) {
      double weight = scores[choices[n]];
      if (a->renormalise) weight /= total + 1e-20;
      a->weights[row * a->chosen + n] = weight * a->scale * (a->scales ? a->scales[choices[n]] : 1);
    }
  }
}

typedef struct {
  int32_t slot, start, stop;  // start and stop: of the tickets that this rank serves
} Share;

typedef struct {
  Pairs found;
  const int32_t *choices;
  const float *weights;
  const int32_t *positions, *sequences;  // each row's: the second is `Batch.slots`
  const Share *shares;
  uint32_t *loads;  // they may wrap round, since only balancing reads and clears them
  int64_t rows, chosen, slots, padding_slot;
} Dispatch;

// The slot for a row's choice, counted over all rows, or -1 if this rank is not to compute it.
static int32_t slot_of(const Dispatch *a, int64_t choice) {
  const int64_t row = choice / a->chosen;
  if (a->sequences[row] == a->padding_slot) return -1;
  const int32_t ticket = (uint32_t)a->positions[row] * TICKET_STRIDE % TICKETS;
  const Share *share = a->shares + a->choices[choice];
  return share->start <= ticket && ticket < share->stop ? share->slot : -1;
}

// A counting sort of this rank's pairs by slot. Runs on one thread.
void dispatch_pairs(const Dispatch *a, Part *part) {
  int32_t counts[a->slots + 1], next[a->slots + 1];  // an array may not be empty
  memset(counts, 0, sizeof counts);
  for (int64_t choice = 0; choice < a->rows * a->chosen; choice++) {
    const int32_t slot = slot_of(a, choice);
    if (slot >= 0) counts[slot]++, a->loads[a->choices[choice]]++;
  }
  PairRun *run = a->found.runs;
  for (int32_t slot = 0, first = 0; slot < a->slots; slot++) {
    next[slot] = first;
    int32_t left = counts[slot];
    for (int32_t runs = (left + MOST_RUN_PAIRS - 1) / MOST_RUN_PAIRS; runs; runs--) {
      const int32_t count = left / runs;
      *run++ = (PairRun){slot, first, count};
      first += count, left -= count;
    }
  }
  *a->found.run_count = run - a->found.runs;
  for (int64_t choice = 0; choice < a->rows * a->chosen; choice++) {
    const int32_t slot = slot_of(a, choice);
    if (slot >= 0) a->found.pairs[next[slot]++] = (Pair){choice / a->chosen, a->weights[choice]};
  }
}
