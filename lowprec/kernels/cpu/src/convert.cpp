// Elementwise passes: conversion, gradient accumulation, and sums of products.
#include "blocks.h"
#include "runtime.h"

template <Rounding R, class From, class To>
static void convert(const From* x, To* out, i64 size, uint64_t key, i64 offset) {
  parallel_ranges(size, ELEMENT_GRAIN, [&](i64 begin, i64 end) {
    Counter counter(offset + begin);
    for_vectors(begin, end, [&counter, x, out, key](i64 i, i64 count) LAMBDA_INLINE {
      __builtin_prefetch((const char*)(x + i) + 1024);
      store<R>(out + i, load(x + i, count), count, counter.bits(key));
      counter.advance();
    });
  });
}

EXPORT int lowprec_convert(const void* x, i64 from, void* out, i64 to, i64 size, i64 rounding, i64 key, i64 offset) {
  with_type(from, [&](auto source) {
    with_type(to, [&](auto target) {
      auto* in = (const decltype(source)*)x;
      auto* result = (decltype(target)*)out;
      if (rounding == STOCHASTIC) convert<STOCHASTIC>(in, result, size, key, offset);
      else if (rounding == NEAREST_AWAY) convert<NEAREST_AWAY>(in, result, size, key, offset);
      else convert<NEAREST>(in, result, size, key, offset);
    });
  });
  return OK;
}

template <class T> static void accumulate(T* total, const T* x, i64 size, uint64_t key, i64 offset) {
  parallel_ranges(size, ELEMENT_GRAIN, [&](i64 begin, i64 end) {
    Counter counter(offset + begin);
    for_vectors(begin, end, [&counter, total, x, key](i64 i, i64 count) LAMBDA_INLINE {
      store<STOCHASTIC>(total + i, load(total + i, count) + load(x + i, count), count, counter.bits(key));
      counter.advance();
    });
  });
}

EXPORT int lowprec_accumulate(void* total, const void* x, i64 type, i64 size, i64 key, i64 offset) {
  with_type(type, [&](auto t) { accumulate((decltype(t)*)total, (const decltype(t)*)x, size, key, offset); });
  return OK;
}

// One sum for each `grain` elements, which the caller adds up in float64.
EXPORT int lowprec_sum_squares(const void* x, i64 type, i64 size, i64 grain, float* sums) {
  with_type(type, [&](auto t) {
    auto* in = (const decltype(t)*)x;
    parallel_ranges(size, grain, [&](i64 begin, i64 end) {
      F sum = {}, other = {};  // two chains hide the addition's latency
      for_vectors(begin, end, VECTOR_BODY(i, count) {
        F v = load(in + i, count), next = fmadd(v, v, other);
        other = sum;
        sum = next;
      });
      sums[begin / grain] = sum_lanes(sum + other);
    });
  });
  return OK;
}

// The dot product of each block with the same 32 places of x.
EXPORT int lowprec_block_dots(const void* data, i64 format, const void* x, i64 type, i64 blocks, float* out) {
  const bool known = with_format(format, [&](auto b) {
    constexpr i64 BLOCK = decltype(b)::SIZE;
    with_type(type, [&](auto t) {
      parallel_ranges(blocks, ELEMENT_GRAIN / BLOCK, [=](i64 begin, i64 end) {
        for (i64 block = begin; block < end; block++) {
          F sum = {};
          UNROLL for (i64 i = 0; i < BLOCK; i += W)
            sum = fmadd(load_at((const decltype(b)*)data + block, i, W),
                        load((const decltype(t)*)x + block * BLOCK + i), sum);
          out[block] = sum_lanes(sum);
        }
      });
    });
  });
  return known ? OK : UNKNOWN_KIND;
}
