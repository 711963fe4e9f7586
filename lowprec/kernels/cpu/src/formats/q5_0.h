#pragma once
#include "block.h"

struct Q5_0 : Block32 {
  static constexpr i64 TYPE = 6, LARGEST_CODE = 31, ZERO = 16;
  uint16_t factor;
  uint8_t top_bits[SIZE / 8];
  int8_t pairs[SIZE / 2];

  MEMBER F load(uint64_t column) const {
    return to_float((nibbles(pairs, column) | fifth_bits(top_bits, column)) - (int)ZERO) * splat_half(factor);
  }
  INLINE U codes(PanelBlock block, i64, i64 quad) { return nibbles(block, 1, quad) | fifth_bits(block, quad); }
};
