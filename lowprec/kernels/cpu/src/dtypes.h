// Loading and rounding the storage types. kernels/rounding.py and kernels/random.py define the same bits.
#pragma once
#include "vec.h"

struct bf16 { uint16_t bits; };
struct fp16 { uint16_t bits; };

// GGUF's numbers, which the block formats go by too.
enum Type { FP32 = 0, FP16 = 1, BF16 = 30 };
enum Rounding { NEAREST, STOCHASTIC, NEAREST_AWAY };

// Calls body with a value of the C++ type that `type` names.
template <class Body> INLINE void with_type(i64 type, Body body) {
  if (type == BF16) body(bf16{});
  else if (type == FP16) body(fp16{});
  else body(float{});
}

// The first `count` elements, and zeros after them.
INLINE F load(const float* p, i64 count = W) { return read_bytes<F>(p, 4 * count); }
INLINE F load(const bf16* p, i64 count = W) { return (F)(widen(read_bytes<U16>(p, 2 * count)) << 16); }
INLINE F load(const fp16* p, i64 count = W) { return from_half(read_bytes<U16>(p, 2 * count)); }

template <Rounding R> INLINE F encode(float*, F x, U) { return x; }

template <Rounding R> INLINE U16 encode(bf16*, F x, U random) {
  U bits = (U)x, increment = U{} + 0x8000u;
  I magnitude = (I)vabs(x);
  if (R == NEAREST) increment = 0x7FFFu + ((bits >> 16) & 1u);
  if (R == STOCHASTIC) increment = magnitude > 0x7F7F0000 ? increment : random >> 16;
  return narrow(magnitude > 0x7F800000 ? U{} + 0x7FC0u : (bits + increment) >> 16);
}

INLINE F uniform(U random) { return to_float((I)(random >> 8)) * 0x1p-24f; }

template <Rounding R> INLINE U16 encode(fp16*, F x, U random) {
  if (R == NEAREST) return to_half(x);
  // Where every lane is normal in fp16, the rule below comes to one addition.
  const I size = (I)vabs(x);
  if (R == STOCHASTIC && __builtin_expect(!any_outside(size, 113 << 23, 0x477FE000), 1))
    return to_half((F)(((U)x + (~random >> 19)) & ~0x1FFFu));
  // Count in units of fp16's last place, which is fixed below 2^-14, so subnormals round like the rest.
  F magnitude = lesser(splat(65504.0f), vabs(x));
  U unit = (U)greater((I)magnitude & 0x7F800000, I{} + (113 << 23)) - (10u << 23);
  F units = magnitude * (F)((254u << 23) - unit);
  I below = truncate(units);
  F fraction = units - to_float(below);
  I up = R == STOCHASTIC ? uniform(random) < fraction : fraction >= 0.5f;
  return to_half(vabs(x) < 65504.0f ? with_sign(to_float(below - up) * (F)unit, x) : x);
}

template <Rounding R = NEAREST, class T> INLINE void store(T* p, F x, i64 count = W, U random = U{}) {
  auto encoded = encode<R>(p, x, random);
  memcpy(p, &encoded, sizeof(T) * count);
}

// W consecutive 64-bit element indices, from which random bits are a pure function.
struct Counter {
  static constexpr uint32_t HIGH_STEP = 0x9E3779B9u;
  U low, high;  // high is the index's upper half times HIGH_STEP

  explicit Counter(uint64_t first) {
    low = (U)lane_index() + (uint32_t)first;
    high = (uint32_t)(first >> 32) * HIGH_STEP + ((U)(low < (uint32_t)first) & HIGH_STEP);
  }
  void advance() {
    low += (uint32_t)W;
    high += (U)((low & ~(uint32_t)(W - 1)) == 0u) & HIGH_STEP;
  }
  // Half of the key enters between the multiplications, so that no two keys give shifted copies of one sequence.
  U bits(uint64_t key) const {
    U x = low + (uint32_t)key;
    x = (x ^ (x >> 16)) * 0x21F0AAADu + (high + (uint32_t)(key >> 32));
    x = (x ^ (x >> 15)) * 0x735A2D97u;
    return x ^ (x >> 15);
  }
};
