// All-reduce through the segment that parallel/shared_memory.py describes.
#include <sched.h>
#include <time.h>

#include "team.h"

typedef struct {
  float *x, *banks;
  atomic_long *counters;
  double *seconds;
  int64_t count, rank, size, slot_floats, line_words;
  double timeout;
} AllReduce;

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + 1e-9 * time.tv_nsec;
}

// Spins briefly, then yields, since the peer may need this core, then naps. False on a timeout.
static int wait_for(atomic_long *counter, long turn, double timeout) {
  for (double began = now(); atomic_load(counter) < turn;) {
    double waited = now() - began;
    if (waited > timeout) return 0;
    if (waited > 2e-3) nanosleep(&(struct timespec){0, 50000}, NULL);
    else if (waited > 5e-6) sched_yield();
  }
  return 1;
}

// Replaces x with its sum over the ranks, added in rank order. Has a single part.
void all_reduce(const AllReduce *a, Part *part) {
  if (*part->timed_out) return;
  const double began = now();
  atomic_long *mine = a->counters + a->rank * a->line_words;
  for (int64_t start = 0; start < a->count; start += a->slot_floats) {
    const int64_t count = lesser(a->slot_floats, a->count - start), turn = *mine + 1;
    float *x = a->x + start, *bank = a->banks + turn % 2 * a->size * a->slot_floats;
    memcpy(bank + a->rank * a->slot_floats, x, 4 * count);
    atomic_store(mine, turn);
    for (int64_t rank = 0; rank < a->size; rank++) {
      if (!wait_for(a->counters + rank * a->line_words, turn, a->timeout)) {
        *part->timed_out = 1;
        return;
      }
      const float *theirs = bank + rank * a->slot_floats;
      if (rank == 0) memcpy(x, theirs, 4 * count);
      else for (int64_t i = 0; i < count; i++) x[i] += theirs[i];
    }
  }
  *a->seconds += now() - began;
}
