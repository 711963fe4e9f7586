#pragma once
#include "block.h"

struct IQ4_NL : Block32 {
  static constexpr i64 TYPE = 20;
  static constexpr int8_t LEVELS[16] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
  uint16_t factor;
  int8_t pairs[SIZE / 2];

  INLINE F levels(const int8_t* pairs, uint64_t column) {
    const I8 index = (read_bytes<I8>(pairs + column % 16) >> (int8_t)((column & 16) / 4)) & 15;
    return to_float(widen(lookup(LEVELS, index)));
  }
  MEMBER F load(uint64_t column) const { return levels(pairs, column) * splat_half(factor); }
  INLINE U codes(PanelBlock block, i64, i64 quad) { return lookup_bytes(LEVELS, nibbles(block, 0, quad)); }
};
