// Sums of products of the narrow integers within each 32-bit lane.
#pragma once
#include "vec.h"

typedef int16_t S __attribute__((vector_size(4 * W)));
typedef uint16_t US __attribute__((vector_size(4 * W)));

// pair_products: a.low * b.low + a.high * b.high, of the two int16 in each lane.
// byte_products: the same for each int16's two bytes, unsigned in a and signed in b. The sums must fit.
// lookup_bytes: each byte, below 16, indexes the table.
#if defined(LOWPREC_AVX512) && !defined(LOWPREC_SIMDE)

INLINE I pair_products(U a, U b) { return (I)_mm512_madd_epi16((__m512i)a, (__m512i)b); }
INLINE S byte_products(U a, U b) { return (S)_mm512_maddubs_epi16((__m512i)a, (__m512i)b); }
INLINE U lookup_bytes(const int8_t* table, U index) {
  return (U)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(read_bytes<__m128i>(table)), (__m512i)index);
}

#elif defined(LOWPREC_AVX2)

INLINE I pair_products(U a, U b) { return (I)_mm256_madd_epi16((__m256i)a, (__m256i)b); }
INLINE S byte_products(U a, U b) { return (S)_mm256_maddubs_epi16((__m256i)a, (__m256i)b); }
INLINE U lookup_bytes(const int8_t* table, U index) {
  return (U)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(read_bytes<__m128i>(table)), (__m256i)index);
}

#elif defined(LOWPREC_NEON)

INLINE I pair_products(U a, U b) {
  const int16x8_t x = (int16x8_t)a, y = (int16x8_t)b;
  return (I)vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y));
}
INLINE S byte_products(U a, U b) {  // only for a below 128
  const int8x16_t x = (int8x16_t)a, y = (int8x16_t)b;
  return (S)vpaddq_s16(vmull_s8(vget_low_s8(x), vget_low_s8(y)), vmull_high_s8(x, y));
}
INLINE U lookup_bytes(const int8_t* table, U index) { return (U)vqtbl1q_s8(vld1q_s8(table), (uint8x16_t)index); }

#else

INLINE I pair_products(U a, U b) { return ((I)(a << 16) >> 16) * ((I)(b << 16) >> 16) + ((I)a >> 16) * ((I)b >> 16); }
INLINE S byte_products(U a, U b) { return ((S)a & 255) * ((S)((US)b << 8) >> 8) + (S)((US)a >> 8) * ((S)b >> 8); }
INLINE U lookup_bytes(const int8_t* table, U index) {
  for (i64 i = 0; i < 4 * W; i++) ((int8_t*)&index)[i] = table[((uint8_t*)&index)[i]];
  return index;
}

#endif

#if defined(LOWPREC_NEON)
constexpr bool UNSIGNED_BYTES = false;
#else
constexpr bool UNSIGNED_BYTES = true;
#endif

// What add_byte_dots adds, on any CPU.
INLINE U plain_byte_dots(U a, U b) {
  auto even = [](U x, bool is_unsigned) LAMBDA_INLINE { return is_unsigned ? (U)((US)x & 255) : (U)((S)((US)x << 8) >> 8); };
  auto odd = [](U x, bool is_unsigned) LAMBDA_INLINE { return is_unsigned ? (U)((US)x >> 8) : (U)((S)x >> 8); };
  return (U)(pair_products(even(a, UNSIGNED_BYTES), even(b, false)) + pair_products(odd(a, UNSIGNED_BYTES), odd(b, false)));
}

// Instructions that multiply and add into 32 bits at once: VNNI on x86, and the dot product on Arm. Only some CPUs of
// a kernel set have them, so they are written in assembly, and callers ask `runtime.vnni` first. The sums are the same.
// add_byte_dots: adds the products of each lane's four bytes, signed in b, and in a unless UNSIGNED_BYTES.
// add_pair_dots: adds pair_products.
#if defined(LOWPREC_AVX512) && !defined(LOWPREC_SIMDE)
#define VNNI(name) name " %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b)
// Older tools do not know AVX-VNNI. Tests build with LOWPREC_PLAIN_DOTS to run its callers on a CPU without it.
#elif defined(LOWPREC_AVX2) && (__GNUC__ >= 11 || __clang_major__ >= 12) && !defined(LOWPREC_PLAIN_DOTS)
#define VNNI(name) "%{vex%} " name " %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b)
#endif

#if defined(VNNI)
constexpr bool HAS_DOTS = true;
INLINE void add_byte_dots(U& sum, U a, U b) { asm(VNNI("vpdpbusd")); }
INLINE void add_pair_dots(U& sum, U a, U b) { asm(VNNI("vpdpwssd")); }
#elif defined(LOWPREC_SIMDE)
constexpr bool HAS_DOTS = true;
INLINE void add_byte_dots(U& sum, U a, U b) { sum = (U)simde_mm512_dpbusd_epi32((__m512i)sum, (__m512i)a, (__m512i)b); }
INLINE void add_pair_dots(U& sum, U a, U b) { sum = (U)simde_mm512_dpwssd_epi32((__m512i)sum, (__m512i)a, (__m512i)b); }
#elif defined(LOWPREC_NEON)
constexpr bool HAS_DOTS = true;
INLINE void add_byte_dots(U& sum, U a, U b) {
#if defined(__ARM_FEATURE_DOTPROD)
  sum = (U)vdotq_s32((int32x4_t)sum, (int8x16_t)a, (int8x16_t)b);
#else
  asm(".arch armv8.2-a+dotprod\n\tsdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(a), "w"(b));
#endif
}
INLINE void add_pair_dots(U& sum, U a, U b) { sum += (U)pair_products(a, b); }
#else
constexpr bool HAS_DOTS = false;
INLINE void add_byte_dots(U& sum, U a, U b) { sum += plain_byte_dots(a, b); }
INLINE void add_pair_dots(U& sum, U a, U b) { sum += (U)pair_products(a, b); }
#endif

// Pins a running sum to a register. Otherwise gcc regroups the integer additions, and spills what it holds back.
#if defined(LOWPREC_AVX2) || (defined(LOWPREC_AVX512) && !defined(LOWPREC_SIMDE))
#define KEEP(sum) asm volatile("" : "+v"(sum))
#else
#define KEEP(sum)
#endif

// Four bytes in every lane. The float broadcast, unlike the integer one, needs no arithmetic port on AMD.
INLINE U broadcast(const void* cell) {
#if defined(LOWPREC_AVX2)
  return (U)_mm256_broadcast_ss((const float*)cell);
#else
  return read_bytes<uint32_t>(cell) + U{};
#endif
}
