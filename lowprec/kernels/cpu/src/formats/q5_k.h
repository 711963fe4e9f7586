#pragma once
#include "q4_k.h"

struct Q5_K : KHeader {
  static constexpr i64 TYPE = 13, LARGEST_CODE = 31;
  int8_t top_bits[GROUP];  // bit g of byte j is the fifth of code j in group g
  int8_t pairs[SIZE / 2];

  MEMBER F load(uint64_t column) const {
    return values(low_bits(pairs, column) | bit_field(top_bits + column % GROUP, column / GROUP, 1) << 4, column);
  }
  INLINE U codes(PanelBlock block, i64 group, i64 quad) {
    const U top = block.cell(HEADER_CELLS + quad) >> (uint32_t)group << 4 & 0x10101010u;
    return low_bits(block, HEADER_CELLS + GROUP / 4, group, quad) | top;
  }
};
