#pragma once
#include "block.h"

struct Q8_0 : Block32 {
  static constexpr i64 TYPE = 8;
  uint16_t factor;
  int8_t levels[SIZE];

  MEMBER F load(uint64_t column) const { return to_float(widen(read_bytes<I8>(levels + column))) * splat_half(factor); }
  INLINE U codes(PanelBlock block, i64, i64 quad) { return block.cell(quad); }
};
