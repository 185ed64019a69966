// Collectives through the segment that parallel/shared_memory.py describes.
#include <sched.h>
#include <time.h>

#include "team.h"

typedef struct {
  float *banks;
  atomic_long *counters;
  atomic_long *aborted;  // parallel/abort.py's word
  double *seconds;
  int64_t rank, size, slot_floats, line_words;
  double timeout;
} Segment;

typedef struct {
  Segment segment;
  float *y;
  const float *sent;  // this rank's parts of the sum: [held, count]
  const struct { int64_t place, additions; } *terms;  // summation.py's Reduction
  int64_t term_count, room, held, count;
} AllReduce;

typedef struct {
  Segment segment;
  float *y;
  double *sums;  // this rank's, which are overwritten
  int64_t count;
} AllReduceDoubles;

typedef struct {
  Segment segment;
  float *y;  // [size, count]
  const float *sent;
  int64_t count;
} AllGather;

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + 1e-9 * time.tv_nsec;
}

// Spins briefly, then yields, since the peer may need this core, then naps.
// False on a timeout or an abort.
static int wait_for(const Segment *s, atomic_long *counter, long turn) {
  for (double began = now(); atomic_load(counter) < turn;) {
    double waited = now() - began;
    if (waited > s->timeout || atomic_load(s->aborted)) return 0;
    if (waited > 2e-3) nanosleep(&(struct timespec){0, 50000}, NULL);
    else if (waited > 5e-6) sched_yield();
  }
  return 1;
}

// The bank of this rank's next turn.
static float *next_bank(const Segment *s) {
  return s->banks + (s->counters[s->rank * s->line_words] + 1) % 2 * s->size * s->slot_floats;
}

// Announces that this rank has filled its slot, and waits until all have. False if it gave up.
static int take_turn(const Segment *s, Part *part) {
  const long turn = ++s->counters[s->rank * s->line_words];
  for (int64_t rank = 0; rank < s->size; rank++)
    if (!wait_for(s, s->counters + rank * s->line_words, turn)) {
      *part->timed_out = 1;
      return 0;
    }
  return 1;
}

// Adds up one turn's parts, of `count` floats each, in the order of the terms.
static void add_parts(const AllReduce *a, float *y, const float *bank, int64_t count) {
  const float *parts[a->term_count];
  for (int64_t term = 0; term < a->term_count; term++) {
    const int64_t place = a->terms[term].place;
    parts[term] = bank + place / a->room * a->segment.slot_floats + place % a->room * count;
  }
  Floats stack[a->term_count];
  for (int64_t i = 0; i < count; i += LANES) {
    for (int64_t term = 0, depth = 0; term < a->term_count; term++) {
      Floats sum = load_up_to(parts[term] + i, count - i);
      for (int64_t n = a->terms[term].additions; n; n--) sum = stack[--depth] + sum;
      stack[depth++] = sum;
    }
    store_up_to(y + i, stack[0], count - i);
  }
}

// y = the sum of all ranks' parts. A turn carries the same stretch of each. Runs on one thread.
void all_reduce(const AllReduce *a, Part *part) {
  const Segment *s = &a->segment;
  const double began = now();
  const int64_t stretch = s->slot_floats / a->room;
  for (int64_t start = 0; start < a->count; start += stretch) {
    const int64_t count = lesser(stretch, a->count - start);
    float *bank = next_bank(s), *slot = bank + s->rank * s->slot_floats;
    for (int64_t i = 0; i < a->held; i++)
      memcpy(slot + i * count, a->sent + i * a->count + start, 4 * count);
    if (!a->held) memset(slot, 0, 4 * count);  // a sum in rank order reads every rank's
    if (!take_turn(s, part)) return;
    add_parts(a, a->y + start, bank, count);
  }
  *s->seconds += now() - began;
}

// y = the sum of all ranks' doubles, in rank order, rounded to floats. Runs on one thread.
void all_reduce_doubles(const AllReduceDoubles *a, Part *part) {
  const Segment *s = &a->segment;
  const double began = now();
  const int64_t stretch = s->slot_floats / 2;
  for (int64_t start = 0; start < a->count; start += stretch) {
    const int64_t count = lesser(stretch, a->count - start);
    double *bank = (double *)next_bank(s), *sums = a->sums + start;
    memcpy(bank + s->rank * stretch, sums, 8 * count);
    if (!take_turn(s, part)) return;
    memcpy(sums, bank, 8 * count);
    for (int64_t rank = 1; rank < s->size; rank++)
      for (int64_t i = 0; i < count; i++) sums[i] += bank[rank * stretch + i];
    for (int64_t i = 0; i < count; i++) a->y[start + i] = sums[i];
  }
  *s->seconds += now() - began;
}

// y = every rank's words, in rank order. Runs on one thread.
void all_gather(const AllGather *a, Part *part) {
  const Segment *s = &a->segment;
  const double began = now();
  for (int64_t start = 0; start < a->count; start += s->slot_floats) {
    const int64_t count = lesser(s->slot_floats, a->count - start);
    float *bank = next_bank(s);
    memcpy(bank + s->rank * s->slot_floats, a->sent + start, 4 * count);
    if (!take_turn(s, part)) return;
    for (int64_t rank = 0; rank < s->size; rank++)
      memcpy(a->y + rank * a->count + start, bank + rank * s->slot_floats, 4 * count);
  }
  *s->seconds += now() - began;
}
