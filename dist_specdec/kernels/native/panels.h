// The layout of packed weights; packing.py explains it.
#pragma once
#include "team.h"

#define PANEL (LANES * TILE_VECTORS)  // outputs
#define CHUNK 64                      // steps kept in L1 while every row passes over them
#define GROUP (4 / TILE_VECTORS)      // steps that compressed formats store together

enum { FLOAT32, BFLOAT16, FLOAT8, BFLOAT12 };

INLINE int64_t step_bytes(int format) {
  return PANEL * (format == FLOAT8 ? 2 : format == BFLOAT12 ? 3 : 4);
}

// A 12-bit code sits in a bf16's 16 bits as s0000eeeemmmmmmm. Four vectors of codes are stored as
// three: the last is spread over the gaps in the others.
#define CODE_BITS 0x87FF87FF

INLINE void fold_codes(Words w[4]) {
  w[0] |= (w[3] & 0x000F000F) << 11;
  w[1] |= (w[3] & 0x00F000F0) << 7;
  w[2] |= (w[3] & 0x07000700) << 3 | (w[3] & 0x80008000) >> 1;
}

INLINE Words last_codes(const Words w[3]) {
  return (w[0] >> 11 & 0x000F000F) | (w[1] >> 7 & 0x00F000F0) | (w[2] >> 3 & 0x07000700) |
         (w[2] << 1 & 0x80008000);
}
