#pragma once
#include "block.h"

struct Q4_1 : Block32 {
  static constexpr i64 TYPE = 3, LARGEST_CODE = 15, FACTORS = 2;
  static constexpr bool HAS_OFFSET = true;
  uint16_t factor, least;
  int8_t pairs[SIZE / 2];

  MEMBER F load(uint64_t column) const {
    return fmadd(to_float(nibbles(pairs, column)), splat_half(factor), splat_half(least));
  }
  INLINE U codes(PanelBlock block, i64, i64 quad) { return nibbles(block, 0, quad); }
  INLINE F offset(PanelBlock block, i64) { return block.factor(1); }
};
