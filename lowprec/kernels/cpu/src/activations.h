// The nonlinear functions that training and decoding share.
#pragma once
#include "dtypes.h"

// Both activations are x * sigmoid(s(x)): s = x for SiLU, and a cubic for GELU's tanh form.
INLINE F activate(F x, bool gelu, F* slope = nullptr) {
  constexpr float LINEAR = 1.5957691216f, CUBIC = LINEAR * 0.044715f;
  const F sigmoid = vsigmoid(gelu ? x * fmadd(x * x, splat(CUBIC), splat(LINEAR)) : x), y = x * sigmoid;
  if (slope) {
    const F bounded = lesser(x * x, splat(1e4f));
    const F inner = gelu ? fmadd(bounded, splat(3 * CUBIC), splat(LINEAR)) : splat(1.0f);
    *slope = fmadd(y * (1.0f - sigmoid), inner, sigmoid);
  }
  return y;
}

// Turns a row of attention scores, a whole number of vectors, into a softmax over [low, high) times its sum, and
// returns the sum's inverse. `slopes`, if given, takes the soft cap's derivative.
INLINE float exponentiate(float* row, float* slopes, i64 size, int32_t low, int32_t high, float scale, float cap) {
  const F hidden = splat(-__builtin_inff());
  F peak = splat(-3e38f), sum = {};
  for (i64 i = 0; i < size; i += W) {
    F x = load(row + i) * scale;
    if (cap > 0) {
      x = vtanh(x * (1 / cap));
      if (slopes) store(slopes + i, 1.0f - x * x);
      x *= cap;
    }
    if (i < low || i + W > high) x = (U)(lane_index() + (int32_t)(i - low)) < (uint32_t)greater(high - low, 0) ? x : hidden;
    store(row + i, x);
    peak = greater(peak, x);
  }
  const float top = max_lane(peak);
  for (i64 i = 0; i < size; i += W) {
    const F power = vexp(load(row + i) - top);
    store(row + i, power);
    sum += power;
  }
  return low < high ? 1 / sum_lanes(sum) : 0;
}
