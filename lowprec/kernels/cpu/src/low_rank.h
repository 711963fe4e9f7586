// The two thin factors of a LoRA update, which the kernels read as fp32 lines.
#pragma once
#include "dtypes.h"

// `rank` lines of `length` values, with strides in elements.
struct Factor {
  void* data;
  i64 type, rank, length, line_stride, stride;

  // Writes `lines` lines of `padded` values, with zeros wherever the factor does not reach.
  void widen(float* to, i64 lines, i64 padded) const {
    memset(to, 0, 4 * lines * padded);
    with_type(type, [&](auto t) {
      for (i64 line = 0; line < rank; line++) {
        const auto* from = (const decltype(t)*)data + line * line_stride;
        for_vectors(0, length, VECTOR_BODY(i, count) {
          decltype(t) gathered[W] = {};
          if (stride != 1) for (i64 lane = 0; lane < count; lane++) gathered[lane] = from[(i + lane) * stride];
          store(to + line * padded + i, load(stride == 1 ? from + i : gathered, count));
        });
      }
    });
  }

  void write(i64 line, i64 first, F values, i64 count) const {
    with_type(type, [&](auto t) {
      decltype(t) rounded[W];
      store(rounded, values);
      auto* to = (decltype(t)*)data + line * line_stride + first * stride;
      for (i64 lane = 0; lane < count; lane++) to[lane * stride] = rounded[lane];
    });
  }
};
