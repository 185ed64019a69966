// From one row of scores to its winner and any runners-up, with or without noise and truncation.
//
// Nothing is sorted. Top-k, top-p and min-p each keep the tokens from some key up, so the noisy
// leaders above a trial key are the answer if top-p keeps them all, and otherwise give a higher
// trial key. For one winner, that takes 1 + ln(1 / top_p) trials on average.
#pragma once
#include "keys.h"
#include "noise.h"
#include "tree.h"

#define VACANT sort_key(-INFINITY, 0)  // holds a leader's place until a column beats -inf
#define TILE 64  // columns that are passed over together if none of them can matter
#define TOP_K_SLACK 256  // keys that top-k collects, beyond twice its count, before it selects
#define ROUGHNESS 1.08  // the most by which two sums of `rough_exponential` can be out of proportion

typedef struct {
  const float *scores;
  const int64_t *ids;
  int64_t width;
} Row;

// The scores from column `i` on, with -inf past the row's end.
INLINE Floats scores_at(Row row, int64_t i) {
  if (i + LANES <= row.width) return load(row.scores + i);
  Floats scores = splat(-INFINITY);
  if (i < row.width) memcpy(&scores, row.scores + i, 4 * (row.width - i));
  return scores;
}

// Each lane's greatest score in the tile that starts at `first`. NaNs are passed over.
INLINE Floats tile_peaks(Row row, int64_t first) {
  Floats peaks = splat(-INFINITY);
  if (first + TILE <= row.width) {
    UNROLL for (int i = 0; i < TILE; i += LANES)
      peaks = maximum(load(row.scores + first + i), peaks);
  } else {
    for (int64_t i = first; i < row.width; i += LANES) peaks = maximum(scores_at(row, i), peaks);
  }
  return peaks;
}

// Finds the keys of the greatest scores.
static void find_leaders(Leaders leaders, Row row) {
  start_leaders(leaders, VACANT);
  float to_beat = -INFINITY;
  for (int64_t first = 0; first < row.width; first += TILE) {
    if (!any_lane(tile_peaks(row, first) > to_beat)) continue;
    for (int64_t i = first; i < lesser(first + TILE, row.width); i++) {
      if (!(row.scores[i] > to_beat)) continue;
      offer(leaders, sort_key(row.scores[i], i));
      to_beat = score_to_beat(leaders);
    }
  }
}

// Finds the keys of the greatest scores plus noise, among the columns whose own keys are `least` or
// more.
static void find_noisy_leaders(Leaders leaders, Row row, uint64_t stream, int64_t least) {
  start_leaders(leaders, VACANT);
  const float lowest = key_score(least);
  float to_beat = -INFINITY;
  for (int64_t first = 0; first < row.width; first += TILE) {
    const Floats peaks = tile_peaks(row, first);
    if (!any_lane((peaks >= lowest) & (peaks + MAX_NOISE > to_beat))) continue;
    const int count = lesser(TILE, row.width - first);
    const float *scores = row.scores + first;
    const int64_t *ids = row.ids + first;
    int32_t hopeful[TILE], any = 0;
    for (int i = 0; i < count; i++) {
      hopeful[i] = (scores[i] >= lowest) & (scores[i] + noise_ceiling(stream, ids[i]) > to_beat);
      any |= hopeful[i];
    }
    for (int i = 0; any && i < count; i++) {
      if (!hopeful[i] || sort_key(scores[i], first + i) < least) continue;
      offer(leaders, sort_key(scores[i] + gumbel_noise(stream, ids[i]), first + i));
      to_beat = score_to_beat(leaders);
    }
  }
}

// The row's `k`-th greatest key, for k below its width. `keys` has room for the whole row's.
static int64_t kth_key(Row row, int64_t k, int64_t *keys) {
  int64_t count = 0, least = least_key(-INFINITY);
  for (int64_t first = 0; first < row.width; first += TILE) {
    if (!any_lane(tile_peaks(row, first) >= key_score(least))) continue;
    for (int64_t i = first; i < lesser(first + TILE, row.width); i++) {
      keys[count] = sort_key(row.scores[i], i);
      count += keys[count] > least;
    }
    if (count >= 2 * k + TOP_K_SLACK) least = keep_greatest(keys, count, k), count = k;
  }
  return keep_greatest(keys, count, k);
}

// Which of the `scores` from column `i` on have keys that are `least` or more.
INLINE Ints at_least(Floats scores, int32_t i, int64_t least) {
  const float lowest = key_score(least);
  const int32_t last_tie = lesser(key_index(least), INT32_MAX);
  return (scores > lowest) | ((scores == lowest) & (lane_numbers() + i <= last_tie));
}

// The mass of the columns whose keys are `least` or more.
//
// A column's mass is exp(score - peak), as an integer multiple of 2^-40, so that the order of the
// sum does not show. It is held in two halves of 20 bits, since AVX2 converts to int32 only.
static int64_t mass_from(Row row, int64_t least, float peak) {
  int64_t total = 0;
  for (int64_t first = 0; first < row.width; first += TILE) {
    if (!any_lane(tile_peaks(row, first) >= key_score(least))) continue;
    Ints highs = {0}, lows = {0};
    for (int32_t i = first; i < first + TILE; i += LANES) {
      const Floats scores = scores_at(row, i);
      const Floats mass =
          choose(at_least(scores, i, least), exponential(scores - peak) * 0x1p20f, splat(0));
      const Ints high = __builtin_convertvector(mass, Ints);
      highs += high;
      lows += (Ints)SIMD(cvtps_epi32)((mass - __builtin_convertvector(high, Floats)) * 0x1p20f);
    }
    for (int lane = 0; lane < LANES; lane++) total += ((int64_t)highs[lane] << 20) + lows[lane];
  }
  return total;
}

// From 1 to 1.062 times exp(x), for x from -80 to 0: a float's bits are nearly its log2.
INLINE Floats rough_exponential(Floats x) {
  const Floats bits = maximum(x, splat(-80)) * (float)(M_LOG2E * 0x1p23);
  return (Floats)((Ints)SIMD(cvtps_epi32)(bits) + (127 << 23));
}

// Whether the columns from key `above` up have less than `top_p` of the mass from key `least` up.
//
// Rough masses settle that for about 99 rows in 100, and only ever as the exact ones would.
static int within_top_p(Row row, int64_t above, int64_t least, float peak, double top_p) {
  Floats upper_sums = {0}, lower_sums = {0};
  for (int64_t first = 0; first < row.width; first += TILE) {
    if (!any_lane(tile_peaks(row, first) >= key_score(least))) continue;
    Floats uppers = {0}, lowers = {0};  // a tile's own, so that the sums round less
    for (int32_t i = first; i < first + TILE; i += LANES) {
      const Floats scores = scores_at(row, i), mass = rough_exponential(scores - peak);
      const Ints is_upper = at_least(scores, i, above);
      uppers += (Floats)((Ints)mass & is_upper);
      lowers += (Floats)((Ints)mass & at_least(scores, i, least) & ~is_upper);
    }
    upper_sums += uppers, lower_sums += lowers;
  }
  const double upper = lane_sum(upper_sums) * (1 - top_p), lower = lane_sum(lower_sums) * top_p;
  const double rounding = row.width * 0x1p-40;  // of the exact masses
  if (ROUGHNESS * upper + rounding < lower) return 1;
  if (ROUGHNESS * lower + rounding < upper) return 0;
  return mass_from(row, above, peak) < top_p * mass_from(row, least, peak);
}

// The least score whose chance is at least `min_p` times the peak's.
static float min_p_score(float peak, double min_p) {
  const double bound = peak + log(min_p);
  return (float)bound < bound ? nextafterf(bound, INFINITY) : bound;
}

// Writes the keys, without noise, of those `noisy` leaders whose keys are below `limit`, greatest
// first. Returns their number.
static int64_t own_keys_below(int64_t *keys, Leaders noisy, Row row, int64_t limit) {
  const Leaders own = {keys, noisy.count};
  start_leaders(own, INT64_MIN);
  int64_t count = 0;
  for (int64_t place = 0; place < noisy.count && noisy.keys[place] != VACANT; place++) {
    const int64_t column = key_index(noisy.keys[place]), key = sort_key(row.scores[column], column);
    if (key < limit) offer(own, key), count++;
  }
  return count;
}

// As `find_noisy_leaders`, among the columns that the node's top-k, top-p and min-p keep.
static void find_truncated_leaders(Leaders leaders, Row row, const Settings *s, int64_t *scratch) {
  int64_t top;
  find_leaders((Leaders){&top, 1}, row);
  const float peak = key_score(top);
  if (isinf(peak)) {
    start_leaders(leaders, VACANT);
    offer(leaders, top);
    return;
  }
  int64_t in_top_k = least_key(-INFINITY);
  if (0 < s->top_k && s->top_k < row.width) in_top_k = kth_key(row, s->top_k, scratch);
  int64_t least = greater(in_top_k, least_key(min_p_score(peak, s->min_p)));
  int64_t surely_kept = top;  // top-p keeps the keys from this one up
  for (;;) {
    find_noisy_leaders(leaders, row, s->stream, least);
    if (s->top_p >= 1) return;
    int64_t doubtful[CHOICES], kept = 0;
    const int64_t count = own_keys_below(doubtful, leaders, row, surely_kept);
    for (int64_t most = count; kept < most;) {  // bisects for how many of those it keeps
      const int64_t middle = (kept + most) / 2;
      if (within_top_p(row, doubtful[middle] + 1, in_top_k, peak, s->top_p)) kept = middle + 1;
      else most = middle;
    }
    if (kept == count) return;
    if (kept > 0) surely_kept = doubtful[kept - 1];
    least = doubtful[kept] + 1;
  }
}
