// The rotation that both operands of an int8 product get along their depth. kernels/int8.py defines it.
#pragma once
#include "vec.h"

constexpr i64 ROTATION = 64;

INLINE void hadamard_of_eight(F (&x)[8]) {
  UNROLL for (int span = 1; span < 8; span *= 2)
    UNROLL for (int i = 0; i < 8; i++)
      if (!(i & span)) {
        const F sum = x[i] + x[i + span];
        x[i + span] = x[i] - x[i + span], x[i] = sum;
      }
}

// Rotates each 64 vectors of the strip, which makes them 8 times longer, and returns each lane's largest magnitude.
// That is NaN if any value is.
static F rotate(F* strip, i64 depth) {
  I peaks[2] = {};
  for (F* values = strip; values < strip + depth; values += ROTATION) {
    UNROLL for (int high = 0; high < 8; high++) {
      F x[8];
      UNROLL for (int low = 0; low < 8; low++) x[low] = values[8 * high + low];
      hadamard_of_eight(x);
      // Changing the signs of the inputs by one row of the Hadamard matrix only reorders the outputs.
      UNROLL for (int low = 0; low < 8; low++) values[8 * high + low] = x[low ^ high];
    }
    for (int low = 0; low < 8; low++) {
      F x[8];
      UNROLL for (int high = 0; high < 8; high++) x[high] = values[8 * high + low];
      hadamard_of_eight(x);
      UNROLL for (int high = 0; high < 8; high++) {
        values[8 * high + low] = x[high];
        peaks[high % 2] = greater(peaks[high % 2], (I)vabs(x[high]));
      }
    }
  }
  return (F)greater(peaks[0], peaks[1]);
}
