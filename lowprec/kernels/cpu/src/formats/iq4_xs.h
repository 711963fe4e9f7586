#pragma once
#include "iq4_nl.h"

// `top_bits` would not fill a cell, so a panel keeps it as a second factor.
struct IQ4_XS : Block32 {
  static constexpr i64 TYPE = 23, SIZE = 256, FACTORS = 2;
  static constexpr int MULTIPLE_ZERO = 32;
  uint16_t factor;
  uint16_t top_bits;    // two of each group's multiple
  uint8_t low_bits[4];  // and the other four
  int8_t pairs[SIZE / 2];

  template <class Cell> INLINE Cell multiple(Cell low, Cell top, uint32_t group) {
    return (low >> 4 * group & 15u) | (top >> 2 * group & 3u) << 4;
  }
  MEMBER F load(uint64_t column) const {
    const int stored = multiple<uint32_t>(read_bytes<uint32_t>(low_bits), top_bits, column / GROUP);
    return IQ4_NL::levels(pairs + column / GROUP * 16, column) * (splat_half(factor) * (float)(stored - MULTIPLE_ZERO));
  }
  INLINE U codes(PanelBlock block, i64 group, i64 quad) {
    return lookup_bytes(IQ4_NL::LEVELS, nibbles(block, 1 + 4 * group, quad));
  }
  INLINE F scale(PanelBlock block, i64 group) {
    return block.factor(0) * to_float((I)multiple(block.cell(0), block.factor_bits(1), group) - MULTIPLE_ZERO);
  }
};
