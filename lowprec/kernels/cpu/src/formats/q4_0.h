#pragma once
#include "block.h"

struct Q4_0 : Block32 {
  static constexpr i64 TYPE = 2, LARGEST_CODE = 15, ZERO = 8;
  uint16_t factor;
  int8_t pairs[SIZE / 2];

  MEMBER F load(uint64_t column) const { return to_float(nibbles(pairs, column) - (int)ZERO) * splat_half(factor); }
  INLINE U codes(PanelBlock block, i64, i64 quad) { return nibbles(block, 0, quad); }
};
