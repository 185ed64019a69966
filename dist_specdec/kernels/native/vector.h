// Vectors of floats for AVX-512 or AVX2, and the few operations that need intrinsics.
#pragma once
#include <immintrin.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
#define ROLLED _Pragma("GCC unroll 1")

// A register tile is TILE_ROWS x TILE_VECTORS accumulators: most of the register file.
#define TILE_ROWS 6
#ifdef __AVX512F__
#define LANES 16
#define TILE_VECTORS 4
#define SIMD(name) _mm512_##name
typedef __m512i Raw;
typedef __m256i HalfRaw;
#else
#define LANES 8
#define TILE_VECTORS 2
#define SIMD(name) _mm256_##name
typedef __m256i Raw;
typedef __m128i HalfRaw;
#endif

typedef float Floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t Ints __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t Words __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int16_t Halves __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint16_t Shorts __attribute__((vector_size(2 * LANES), aligned(2), may_alias));
typedef uint16_t Bf16;

// Runs `call` with `n`, from 1 to TILE_ROWS, as the constant ROWS, so that its loops unroll.
#define ROWS_CASE(k, call) case k: { enum { ROWS = k }; call; } break;
#define WITH_ROWS(n, call) switch (n) { \
  ROWS_CASE(1, call) ROWS_CASE(2, call) ROWS_CASE(3, call) \
  ROWS_CASE(4, call) ROWS_CASE(5, call) ROWS_CASE(6, call) }

INLINE int64_t lesser(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t greater(int64_t a, int64_t b) { return a > b ? a : b; }

INLINE Floats splat(float x) { return SIMD(set1_ps)(x); }
INLINE Floats load(const void *p) { return *(const Floats *)p; }
INLINE void store(void *p, Floats v) { *(Floats *)p = v; }
INLINE Floats fused(Floats a, Floats b, Floats c) { return SIMD(fmadd_ps)(a, b, c); }
// The value, computed here and now. GCC would put off a sum until its next use, and run out of
// AVX2's 16 registers for the operands.
INLINE Floats settled(Floats v) {
#ifndef __AVX512F__
  __asm__ volatile("" : "+x"(v));
#endif
  return v;
}
INLINE Floats maximum(Floats a, Floats b) { return SIMD(max_ps)(a, b); }
INLINE Floats minimum(Floats a, Floats b) { return SIMD(min_ps)(a, b); }
INLINE Floats choose(Ints mask, Floats yes, Floats no) {
  return (Floats)((mask & (Ints)yes) | (~mask & (Ints)no));
}

// A row's ragged end takes the same arithmetic as its body, with zeros in the spare lanes.
INLINE Floats load_up_to(const float *p, int64_t n) {
  if (n >= LANES) return load(p);
  Floats v = {0};
  memcpy(&v, p, 4 * n);
  return v;
}
INLINE void store_up_to(float *p, Floats v, int64_t n) {
  if (n >= LANES) store(p, v);
  else memcpy(p, &v, 4 * n);
}

#ifdef __AVX512F__
INLINE Floats load_bf16(const void *p) {
  return (Floats)((Words)_mm512_cvtepu16_epi32(_mm256_loadu_si256(p)) << 16);
}
INLINE Floats load_int8(const void *p) {
  return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(p)));
}
INLINE Shorts widen_bytes(const void *p) {
  return (Shorts)_mm256_cvtepi8_epi16(_mm_loadu_si128(p));
}
INLINE int any_lane(Ints mask) { return _mm512_test_epi32_mask((Raw)mask, (Raw)mask) != 0; }
INLINE float lane_sum(Floats v) { return _mm512_reduce_add_ps(v); }
INLINE float lane_max(Floats v) { return _mm512_reduce_max_ps(v); }
#else
INLINE Floats load_bf16(const void *p) {
  return (Floats)((Words)_mm256_cvtepu16_epi32(_mm_loadu_si128(p)) << 16);
}
INLINE Floats load_int8(const void *p) {
  return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(p)));
}
INLINE Shorts widen_bytes(const void *p) { return (Shorts)_mm_cvtepi8_epi16(_mm_loadl_epi64(p)); }
INLINE int any_lane(Ints mask) { return _mm256_movemask_ps((Floats)mask) != 0; }
INLINE float lane_sum(Floats v) {
  return ((v[0] + v[4]) + (v[2] + v[6])) + ((v[1] + v[5]) + (v[3] + v[7]));
}
INLINE float lane_max(Floats v) {
  float best = v[0];
  for (int i = 1; i < LANES; i++) best = v[i] > best ? v[i] : best;
  return best;
}
#endif

INLINE Floats load_float16(const void *p) { return SIMD(cvtph_ps)((HalfRaw)*(const Shorts *)p); }

// An e4m3 byte's fields, moved into an fp16's, give its value over this factor, subnormal or not.
#define FLOAT8_SHRINK 256
INLINE Floats load_small_float8(const void *p) {
  return SIMD(cvtph_ps)((HalfRaw)(widen_bytes(p) << 7 & 0xBF80));
}

INLINE Ints lane_numbers(void) {
  static const int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return *(const Ints *)numbers;
}

INLINE Bf16 to_bf16(float x) {  // to nearest, ties to even
  uint32_t bits;
  memcpy(&bits, &x, 4);
  return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}
INLINE uint8_t to_float8(float x) {  // e4m3: to nearest, ties to even, saturating at 448
  float size = __builtin_fabsf(x) > 448 ? 448 : __builtin_fabsf(x);
  uint32_t bits, sign = __builtin_signbit(x) ? 0x80 : 0;
  if (size != size) return sign | 0x7F;
  if (size < 0x1p-6f) return sign | (int)__builtin_rintf(size * 0x1p9f);
  memcpy(&bits, &size, 4);
  return sign | (((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - ((127 - 7) << 3));
}
INLINE float from_bf16(Bf16 x) {
  uint32_t bits = (uint32_t)x << 16;
  float value;
  memcpy(&value, &bits, 4);
  return value;
}

// Each lane holds two bf16 values; adds both products to the accumulator.
INLINE Floats dot_pairs(Floats sum, Floats a, Floats b) {
#ifdef __AVX512BF16__
  return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
#else
  sum = fused((Floats)((Words)a & 0xFFFF0000), (Floats)((Words)b & 0xFFFF0000), sum);
  return fused((Floats)((Words)a << 16), (Floats)((Words)b << 16), sum);
#endif
}

// exp(x) = 2^n exp(r) with |r| <= ln(2) / 2, by Taylor's series. exp(0) is exactly 1.
INLINE Floats exponential(Floats x) {
  x = minimum(maximum(x, splat(-80)), splat(80));
  Ints n = (Ints)SIMD(cvtps_epi32)(x * 1.44269504f);
  Floats whole = SIMD(cvtepi32_ps)((Raw)n);
  Floats r = fused(whole, splat(2.12194440e-4f), fused(whole, splat(-0.693359375f), x));
  static const float terms[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1, 1};
  Floats series = splat(1.f / 5040);
  UNROLL for (int i = 0; i < 7; i++) series = fused(series, r, splat(terms[i]));
  return series * (Floats)((n + 127) << 23);
}

INLINE float sum_of_squares(const float *x, int64_t n) {
  Floats sum = {0};
  for (int64_t i = 0; i < n; i += LANES) {
    Floats v = load_up_to(x + i, n - i);
    sum = fused(v, v, sum);
  }
  return lane_sum(sum);
}

INLINE void normalise(float *y, const float *x, const float *weight, int64_t n, float eps) {
  float scale = 1 / __builtin_sqrtf(sum_of_squares(x, n) / n + eps);
  for (int64_t i = 0; i < n; i++) y[i] = x[i] * scale * (weight ? weight[i] : 1);
}

// RoPE, times `scale`. A pair's values lie half of `dim` apart, and `rotation` is cos | sin.
INLINE void rotate(float *y, const float *x, const float *rotation, int64_t dim, float scale) {
  const int64_t half = dim / 2;
  for (int64_t i = 0; i < half; i++) {
    float low = x[i], high = x[half + i], cos = rotation[i], sin = rotation[half + i];
    y[i] = (low * cos - high * sin) * scale;
    y[half + i] = (high * cos + low * sin) * scale;
  }
}
