// Dropout whose mask is a function of a key and each element's index, so the backward pass stores none.
#pragma once
#include "dtypes.h"

struct Dropout {
  float rate, gain;
  uint64_t key;

  Dropout(double rate = 0, i64 key = 0) : rate(rate), gain(1 / (1 - rate)), key(key) {}

  // x holds the W elements from `index` on.
  MEMBER F operator()(F x, i64 index) const {
    if (rate == 0) return x;
    return uniform(Counter(index).bits(key)) < rate ? F{} : x * gain;
  }
};
