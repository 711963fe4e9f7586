// The vector type that every kernel is written over. Only the operations that the compiler's
// vector extension lacks, or compiles badly, are spelled out for each instruction set.
#pragma once
#include <stdint.h>
#include <string.h>

#if defined(LOWPREC_SIMDE)  // runs the AVX-512 source on a CPU without it, for tests
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>
#elif defined(LOWPREC_AVX2) || defined(LOWPREC_AVX512)
#include <immintrin.h>
#elif defined(LOWPREC_NEON)
#include <arm_neon.h>
#endif

#define INLINE static inline __attribute__((always_inline))
#define MEMBER inline __attribute__((always_inline))
#define LAMBDA_INLINE __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

typedef int64_t i64;

#if defined(LOWPREC_AVX512)
constexpr i64 W = 16;
#elif defined(LOWPREC_AVX2)
constexpr i64 W = 8;
#else
constexpr i64 W = 4;
#endif

// W lanes each.
typedef float F __attribute__((vector_size(4 * W)));
typedef int32_t I __attribute__((vector_size(4 * W)));
typedef uint32_t U __attribute__((vector_size(4 * W)));
typedef uint16_t U16 __attribute__((vector_size(2 * W)));
typedef int8_t I8 __attribute__((vector_size(W)));

template <class T> INLINE T lesser(T a, T b) { return b < a ? b : a; }
template <class T> INLINE T greater(T a, T b) { return b > a ? b : a; }
INLINE i64 ceil_div(i64 a, i64 b) { return (a + b - 1) / b; }
INLINE i64 round_up(i64 a, i64 b) { return ceil_div(a, b) * b; }

template <class V> INLINE V read_bytes(const void* from, size_t bytes = sizeof(V)) {
  V v = {};
  memcpy(&v, from, bytes);
  return v;
}

INLINE F splat(float x) { return x - F{}; }
INLINE F to_float(I x) { return __builtin_convertvector(x, F); }
INLINE I truncate(F x) { return __builtin_convertvector(x, I); }
INLINE F vabs(F x) { return (F)((U)x & 0x7FFFFFFFu); }
INLINE F with_sign(F magnitude, F sign) { return (F)((U)magnitude | ((U)sign & 0x80000000u)); }
INLINE I lane_index() {
  I v = {};
  UNROLL for (int i = 0; i < W; i++) v[i] = i;
  return v;
}

// fp16 by integer arithmetic, for builds without the instructions.
INLINE F soft_from_half(U h) {
  U magnitude = h & 0x7FFFu, normal = (magnitude << 13) + (112u << 23);
  F x = magnitude < 0x400u ? to_float((I)magnitude) * 0x1p-24f : (F)normal;
  x = magnitude >= 0x7C00u ? (F)(normal | 0x7F800000u) : x;
  return with_sign(x, (F)(h << 16));
}
INLINE U soft_to_half(F x) {
  U bits = (U)vabs(x);
  U h = (bits - (112u << 23) + 0xFFFu + ((bits >> 13) & 1u)) >> 13;
  h = bits < (113u << 23) ? (U)(vabs(x) + 0.5f) - 0x3F000000u : h;  // 0.5's last place is the subnormal step
  h = bits >= (143u << 23) ? U{} + 0x7C00u : h;
  h = bits > 0x7F800000u ? U{} + 0x7E00u : h;
  return h | (((U)x >> 16) & 0x8000u);
}

// widen and narrow change the lane width; narrow takes lanes below 2^16.
// transpose turns W vectors into their transpose. lookup indexes a table of 16 bytes.
#if defined(LOWPREC_AVX512)

INLINE F fmadd(F a, F b, F c) { return (F)_mm512_fmadd_ps((__m512)a, (__m512)b, (__m512)c); }
INLINE F vsqrt(F x) { return (F)_mm512_sqrt_ps((__m512)x); }
#if defined(LOWPREC_SIMDE)  // which lacks these
INLINE I widen(I8 x) { return __builtin_convertvector(x, I); }
INLINE U widen(U16 x) { return __builtin_convertvector(x, U); }
INLINE U16 narrow(U x) { return __builtin_convertvector(x, U16); }
INLINE F from_half(U16 h) { return soft_from_half(widen(h)); }
INLINE U16 to_half(F x) { return narrow(soft_to_half(x)); }
#else
INLINE I widen(I8 x) { return (I)_mm512_cvtepi8_epi32((__m128i)x); }
INLINE U widen(U16 x) { return (U)_mm512_cvtepu16_epi32((__m256i)x); }
INLINE U16 narrow(U x) { return (U16)_mm512_cvtepi32_epi16((__m512i)x); }
INLINE F from_half(U16 h) { return (F)_mm512_cvtph_ps((__m256i)h); }
INLINE U16 to_half(F x) { return (U16)_mm512_cvtps_ph((__m512)x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC); }
#endif
INLINE I8 lookup(const int8_t* table, I8 index) {
  return (I8)_mm_shuffle_epi8(read_bytes<__m128i>(table), (__m128i)index);
}
INLINE void transpose(F* v) {
  const I low = (lane_index() >> 1) + (lane_index() & 1) * 16, high = low + 8;
  UNROLL for (int round = 0; round < 4; round++) {
    F zipped[16];
    UNROLL for (int i = 0; i < 8; i++) {
      zipped[2 * i] = (F)_mm512_permutex2var_ps((__m512)v[i], (__m512i)low, (__m512)v[i + 8]);
      zipped[2 * i + 1] = (F)_mm512_permutex2var_ps((__m512)v[i], (__m512i)high, (__m512)v[i + 8]);
    }
    UNROLL for (int i = 0; i < 16; i++) v[i] = zipped[i];
  }
}

#elif defined(LOWPREC_AVX2)

INLINE __m128i low_half(I8 x) { return _mm_cvtsi64_si128((i64)x); }
INLINE F fmadd(F a, F b, F c) { return _mm256_fmadd_ps(a, b, c); }
INLINE F vsqrt(F x) { return _mm256_sqrt_ps(x); }
INLINE I widen(I8 x) { return (I)_mm256_cvtepi8_epi32(low_half(x)); }
INLINE U widen(U16 x) { return (U)_mm256_cvtepu16_epi32((__m128i)x); }
INLINE U16 narrow(U x) {
  return (U16)_mm_packus_epi32(_mm256_castsi256_si128((__m256i)x), _mm256_extracti128_si256((__m256i)x, 1));
}
INLINE F from_half(U16 h) { return _mm256_cvtph_ps((__m128i)h); }
INLINE U16 to_half(F x) { return (U16)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }
INLINE I8 lookup(const int8_t* table, I8 index) {
  return (I8)_mm_cvtsi128_si64(_mm_shuffle_epi8(read_bytes<__m128i>(table), low_half(index)));
}
INLINE void transpose(F* v) {
  F pairs[8], quads[8];
  UNROLL for (int i = 0; i < 8; i += 2) {
    pairs[i] = _mm256_unpacklo_ps(v[i], v[i + 1]);
    pairs[i + 1] = _mm256_unpackhi_ps(v[i], v[i + 1]);
  }
  UNROLL for (int i = 0; i < 8; i += 2) {
    int from = (i & 4) + (i & 2) / 2;
    quads[i] = _mm256_shuffle_ps(pairs[from], pairs[from + 2], 0x44);
    quads[i + 1] = _mm256_shuffle_ps(pairs[from], pairs[from + 2], 0xEE);
  }
  UNROLL for (int i = 0; i < 4; i++) {
    v[i] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x20);
    v[i + 4] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x31);
  }
}

#else

INLINE I widen(I8 x) { return __builtin_convertvector(x, I); }
INLINE U widen(U16 x) { return __builtin_convertvector(x, U); }
INLINE U16 narrow(U x) { return __builtin_convertvector(x, U16); }
INLINE I8 lookup(const int8_t* table, I8 i) { return I8{table[i[0]], table[i[1]], table[i[2]], table[i[3]]}; }
INLINE void transpose(F* v) {
  const F a = v[0], b = v[1], c = v[2], d = v[3];
  UNROLL for (int i = 0; i < 4; i++) v[i] = F{a[i], b[i], c[i], d[i]};
}
#if defined(LOWPREC_NEON)
INLINE F fmadd(F a, F b, F c) { return (F)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b); }
INLINE F vsqrt(F x) { return (F)vsqrtq_f32((float32x4_t)x); }
INLINE F from_half(U16 h) { return (F)vcvt_f32_f16(vreinterpret_f16_u16((uint16x4_t)h)); }
INLINE U16 to_half(F x) { return (U16)vreinterpret_u16_f16(vcvt_f16_f32((float32x4_t)x)); }
#else
INLINE F fmadd(F a, F b, F c) { return a * b + c; }
INLINE F vsqrt(F x) {
  return F{__builtin_sqrtf(x[0]), __builtin_sqrtf(x[1]), __builtin_sqrtf(x[2]), __builtin_sqrtf(x[3])};
}
INLINE F from_half(U16 h) { return soft_from_half(widen(h)); }
INLINE U16 to_half(F x) { return narrow(soft_to_half(x)); }
#endif

#endif

// Combines the lanes pairwise: each half with the other.
template <class Quad, class V, class Combine> INLINE auto fold(V x, Combine combine) {
  Quad parts[W / 4];
  memcpy(parts, &x, sizeof x);
  UNROLL for (int half = W / 8; half; half /= 2)
    UNROLL for (int i = 0; i < half; i++) parts[i] = combine(parts[i], parts[i + half]);
  const Quad four = parts[0], two = combine(four, Quad{four[2], four[3], four[2], four[3]});
  return combine(two, Quad{two[1], two[1], two[3], two[3]})[0];
}
typedef float F4 __attribute__((vector_size(16)));
typedef int32_t I4 __attribute__((vector_size(16)));
INLINE float sum_lanes(F x) { return fold<F4>(x, [](F4 a, F4 b) LAMBDA_INLINE { return a + b; }); }
INLINE float max_lane(F x) { return fold<F4>(x, [](F4 a, F4 b) LAMBDA_INLINE { return greater(a, b); }); }
INLINE int32_t max_lane(I x) { return fold<I4>(x, [](I4 a, I4 b) LAMBDA_INLINE { return greater(a, b); }); }
INLINE bool any_lane(I mask) {
#if defined(LOWPREC_AVX2)
  return _mm256_movemask_ps((F)mask) != 0;
#elif defined(LOWPREC_AVX512) && !defined(LOWPREC_SIMDE)
  return _mm512_test_epi32_mask((__m512i)mask, (__m512i)mask) != 0;
#else
  return fold<I4>(mask, [](I4 a, I4 b) LAMBDA_INLINE { return a | b; }) != 0;
#endif
}

// Whether any lane lies outside [low, high], in one comparison.
INLINE bool any_outside(I x, int32_t low, int32_t high) {
#if defined(LOWPREC_AVX512) && !defined(LOWPREC_SIMDE)
  return _mm512_cmpgt_epu32_mask((__m512i)(x - low), _mm512_set1_epi32(high - low)) != 0;
#else
  return any_lane((x < low) | (x > high));
#endif
}

// Adding this to |x| < 2^22 leaves x, rounded to an integer, in the low bits.
constexpr float ROUNDER = 0x1.8p23f;

// e^x within 2 ulp up to x = 88. NaN stays NaN. Below e^-64 it is 0, which keeps subnormals out of later products.
INLINE F vexp(F x) {
  F clamped = lesser(x, splat(88.0f));
  F shifted = fmadd(clamped, splat(1.44269504f), splat(ROUNDER)), n = shifted - ROUNDER;
  F r = fmadd(n, splat(2.12194440e-4f), fmadd(n, splat(-0.693359375f), clamped));
  constexpr float taylor[] = {1 / 720.0f, 1 / 120.0f, 1 / 24.0f, 1 / 6.0f, 0.5f, 1.0f, 1.0f};
  F y = splat(1 / 5040.0f);
  UNROLL for (float term : taylor) y = fmadd(y, r, splat(term));
  return x < -64.0f ? F{} : y * (F)(((U)shifted << 23) + 0x3F800000u);
}
INLINE F vsigmoid(F x) { return 1.0f / (1.0f + vexp(lesser(-x, splat(80.0f)))); }
INLINE F vtanh(F x) {
  F e = vexp(-2.0f * vabs(x)), square = x * x;
  F series = x * fmadd(square, fmadd(square, splat(2 / 15.0f), splat(-1 / 3.0f)), splat(1.0f));
  return square < 0.01f ? series : with_sign((1.0f - e) / (1.0f + e), x);  // 1 - e cancels near 0
}

// Calls body(i, count) for each vector of [begin, end). count is the constant W in all but the last call.
template <class Body> INLINE void for_vectors(i64 begin, i64 end, Body body) {
  i64 i = begin;
  for (; i + W <= end; i += W) body(i, W);
  if (i < end) body(i, (end - i) & (W - 1));
}
#define VECTOR_BODY(i, count) [&](i64 i, i64 count) LAMBDA_INLINE
