// Runs a list of kernel calls in order, on a team of threads.
//
// There are no barriers: a thread takes any part whose earlier calls are done. So a thread that the
// system has put aside holds nobody up, unless it is in the middle of a part.
#include "team.h"

#include <sched.h>

typedef struct {
  void (*kernel)(const void *, Part *);
  int64_t parts, arguments[22];
} Call;

// The library's entry point, which calls.py uses. Returns nonzero if a collective timed out.
int run(const Call *calls, int count, int threads) {
  _Alignas(64) atomic_long taken = 0, done = 0;  // parts, numbered across all calls
  atomic_int timed_out = 0;
#pragma omp parallel num_threads(threads) if (count > 1 || calls->parts > 1)
  for (long call = 0, first = 0, spins = 0; call < count;) {
    long next = taken;
    if (next >= first + calls[call].parts) {
      first += calls[call++].parts;
    } else if (done < first) {
      if (++spins % 4096) _mm_pause();
      else sched_yield();
    } else if (atomic_compare_exchange_weak(&taken, &next, next + 1)) {
      Part part = {next - first, calls[call].parts, &timed_out};
      // What a collective left unwritten must not be used: it may be taken for tokens.
      if (!timed_out) calls[call].kernel(calls[call].arguments, &part);
      done++;
    }
  }
  return timed_out;
}
