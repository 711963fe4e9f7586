#pragma once
#include "block.h"

struct Q5_1 : Block32 {
  static constexpr i64 TYPE = 7, LARGEST_CODE = 31, FACTORS = 2;
  static constexpr bool HAS_OFFSET = true;
  uint16_t factor, least;
  uint8_t top_bits[SIZE / 8];
  int8_t pairs[SIZE / 2];

  MEMBER F load(uint64_t column) const {
    return fmadd(to_float(nibbles(pairs, column) | fifth_bits(top_bits, column)), splat_half(factor), splat_half(least));
  }
  INLINE U codes(PanelBlock block, i64, i64 quad) { return nibbles(block, 1, quad) | fifth_bits(block, quad); }
  INLINE F offset(PanelBlock block, i64) { return block.factor(1); }
};
