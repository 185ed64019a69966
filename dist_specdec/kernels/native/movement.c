// Kernels that compute nothing: they move rows, and read the clock.
#include <time.h>

#include "team.h"

typedef struct {
  int32_t *target;
  const int32_t *source, *target_rows, *source_rows;  // a list that is NULL stands for 0, 1, ...
  int64_t rows, width, target_stride, source_stride;
} CopyRows;

// Copies rows of 32-bit words. A pair with a negative row is skipped.
void copy_rows(const CopyRows *a, Part *part) {
  FOR_MY_SHARE(i, a->rows, part) {
    const int64_t to = a->target_rows ? a->target_rows[i] : i;
    const int64_t from = a->source_rows ? a->source_rows[i] : i;
    if (to >= 0 && from >= 0)
      memmove(a->target + to * a->target_stride, a->source + from * a->source_stride, 4 * a->width);
  }
}

typedef struct {
  int32_t *microseconds;
  const double *waited;
} ReadClock;

// The time, and the seconds spent in collectives, each in microseconds modulo 2^31.
void read_clock(const ReadClock *a, Part *part) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  a->microseconds[0] = (time.tv_sec * 1000000 + time.tv_nsec / 1000) & INT32_MAX;
  a->microseconds[1] = (int64_t)(*a->waited * 1e6) & INT32_MAX;
}
