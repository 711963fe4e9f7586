// AdamW in one pass over memory. kernels/adamw.py describes the 8-bit state.
#include "dtypes.h"
#include "runtime.h"

namespace {

constexpr i64 STATE_BLOCK = 128;
enum Mode { ROUND_NEAREST, ROUND_STOCHASTIC, KAHAN };

struct Step {
  void *weight, *grad, *first, *second;
  float *first_scale, *second_scale;
  bf16* carry;
  i64 rows, width, offset;
  uint64_t key;
  float grad_scale, gain1, gain2, step_size, inverse_root_correction, eps, decay;
};

// An element's one draw rounds its weight and, times these, its moments and carry. An odd factor keeps it exactly uniform.
constexpr uint32_t FIRST_STREAM = 0x915F77F5u, SECOND_STREAM = 0x2C9277B5u, CARRY_STREAM = 0x32A1D4EDu;

INLINE void fetch_later(const void* p) { __builtin_prefetch((const char*)p + 1024); }

// Advances the moments m and v, and returns the change of the weight.
INLINE F advance(const Step& s, F w, F g, F& m, F& v) {
  g *= s.grad_scale;
  m = fmadd(g - m, splat(s.gain1), m);
  v = fmadd(fmadd(g, g, -v), splat(s.gain2), v);
  return fmadd(m / fmadd(vsqrt(v), splat(s.inverse_root_correction), splat(s.eps)), splat(-s.step_size), -s.decay * w);
}

template <Mode M, class T> INLINE void update(const Step& s, i64 i, i64 count, U random, F& m, F& v) {
  T* weight = (T*)s.weight + i;
  const F w = load(weight, count);
  F change = advance(s, w, load((const T*)s.grad + i, count), m, v);
  if (M == KAHAN) change += load(s.carry + i, count);
  store<M == ROUND_NEAREST ? NEAREST : STOCHASTIC>(weight, w + change, count, random);
  if (M == KAHAN) store<STOCHASTIC>(s.carry + i, change - (load(weight, count) - w), count, random * CARRY_STREAM);
}

// The default case, all bf16 and stochastic, in half the instructions: a lane holds two neighbours, which need no
// shuffling, and a NaN made from bf16 values has no low bits that rounding could carry into its sign.
// Returns where it stopped, which is at once if the indices' upper half changes on the way.
i64 step_pairs(const Step s, i64 begin, i64 end) {
  if ((s.offset + begin) >> 32 != (s.offset + end) >> 32) return begin;
  bf16* const arrays[4] = {(bf16*)s.weight, (bf16*)s.first, (bf16*)s.second, (bf16*)s.grad};
  Counter counter(s.offset + begin);
  counter.low += (U)lane_index();
  for (; begin + 2 * W <= end; begin += 2 * W, counter.low += (uint32_t)(2 * W - 2)) {
    U stored[4], results[2][3];
    UNROLL for (int j = 0; j < 4; j++) stored[j] = read_bytes<U>(arrays[j] + begin), fetch_later(arrays[j] + begin);
    UNROLL for (int odd = 0; odd < 2; odd++, counter.low += 1u) {
      F x[4];
      UNROLL for (int j = 0; j < 4; j++) x[j] = (F)(odd ? stored[j] & 0xFFFF0000u : stored[j] << 16);
      x[0] += advance(s, x[0], x[3], x[1], x[2]);
      const U random = counter.bits(s.key), draws[3] = {random, random * FIRST_STREAM, random * SECOND_STREAM};
      UNROLL for (int j = 0; j < 3; j++) results[odd][j] = (U)x[j] + (draws[j] >> 16);
    }
    UNROLL for (int j = 0; j < 3; j++)
      store((float*)(arrays[j] + begin), (F)(results[0][j] >> 16 | (results[1][j] & 0xFFFF0000u)));
  }
  return begin;
}

template <Mode M, class T, class State> void step_floats(const Step& shared) {
  constexpr Rounding R = M == ROUND_NEAREST ? NEAREST : STOCHASTIC;
  parallel_ranges(shared.rows * shared.width, ELEMENT_GRAIN, [&](i64 begin, i64 end) {
    const Step s = shared;  // a copy that stores cannot alias
    State *first = (State*)s.first, *second = (State*)s.second;
    if (M == ROUND_STOCHASTIC && __is_same(T, bf16) && __is_same(State, bf16)) begin = step_pairs(s, begin, end);
    Counter counter(s.offset + begin);
    for_vectors(begin, end, VECTOR_BODY(i, count) {
      const U random = counter.bits(s.key);
      F m = load(first + i, count), v = load(second + i, count);
      update<M, T>(s, i, count, random, m, v);
      store<R>(first + i, m, count, random * FIRST_STREAM);
      store<R>(second + i, v, count, random * SECOND_STREAM);
      counter.advance();
    });
  });
}

template <int Power> INLINE F expand(F code) { return Power == 2 ? code * code : (code * code) * (code * code); }

// The code whose Power-th power is x, chosen so that the decoded value, not the code, is unbiased.
template <Mode M, int Power> INLINE I compress(F x, int32_t top, U random) {
  I below = lesser(truncate(lesser(splat(top), Power == 2 ? vsqrt(x) : vsqrt(vsqrt(x)))), I{} + (top - 1));
  F low = expand<Power>(to_float(below)), high = expand<Power>(to_float(below + 1));
  return below - ((M == ROUND_NEAREST ? splat(0.5f) : uniform(random)) * (high - low) < x - low);
}

INLINE void store_bytes(int8_t* p, I codes, i64 count) {
  I8 bytes = __builtin_convertvector(narrow((U)codes & 255u), I8);
  memcpy(p, &bytes, count);
}

template <Mode M, class T> INLINE void step_block(const Step& s, i64 begin, i64 end, i64 block) {
  constexpr float FIRST_TOP = 127.0f * 127, SECOND_TOP = 255.0f * 255 * 255 * 255, TINY = 1e-37f;
  int8_t *first = (int8_t*)s.first, *second = (int8_t*)s.second;
  const float m_scale = s.first_scale[block], v_scale = s.second_scale[block];
  F ms[STATE_BLOCK / W], vs[STATE_BLOCK / W], m_max = {}, v_max = {};
  U draws[STATE_BLOCK / W];
  Counter counter(s.offset + begin);
  for_vectors(begin, end, VECTOR_BODY(i, count) {
    const uint64_t slot = (uint64_t)(i - begin) / W;
    const F code = to_float(widen(read_bytes<I8>(first + i, count)));
    F m = code * vabs(code) * (1 / FIRST_TOP) * m_scale;
    F v = expand<4>(to_float(widen(read_bytes<I8>(second + i, count)) & 255)) * (1 / SECOND_TOP) * v_scale;
    update<M, T>(s, i, count, draws[slot] = counter.bits(s.key), m, v);
    m_max = greater(m_max, vabs(ms[slot] = m));
    v_max = greater(v_max, vs[slot] = v);
    counter.advance();
  });
  const float m_inverse = 1 / (s.first_scale[block] = greater(max_lane(m_max), TINY));
  const float v_inverse = 1 / (s.second_scale[block] = greater(max_lane(v_max), TINY));
  for_vectors(begin, end, VECTOR_BODY(i, count) {
    const uint64_t slot = (uint64_t)(i - begin) / W;
    I code = compress<M, 2>(vabs(ms[slot]) * m_inverse * FIRST_TOP, 127, draws[slot] * FIRST_STREAM);
    store_bytes(first + i, ms[slot] < 0.0f ? -code : code, count);
    code = compress<M, 4>(vs[slot] * v_inverse * SECOND_TOP, 255, draws[slot] * SECOND_STREAM);
    store_bytes(second + i, greater(code, -(vs[slot] > 0.0f)), count);
  });
}

template <Mode M, class T> void step_bytes(const Step& shared) {
  parallel_ranges(shared.rows, row_grain(shared.width), [&](i64 begin, i64 end) {
    const Step s = shared;
    i64 block = begin * ceil_div(s.width, STATE_BLOCK);
    for (i64 row = begin * s.width; row < end * s.width; row += s.width)
      for (i64 i = row; i < row + s.width; i += STATE_BLOCK)
        step_block<M, T>(s, i, lesser(i + STATE_BLOCK, row + s.width), block++);
  });
}

template <Mode M> void step(const Step& s, i64 type, i64 state_bits) {
  with_type(type, [&](auto t) {
    if (state_bits == 8) step_bytes<M, decltype(t)>(s);
    else if (state_bits == 16) step_floats<M, decltype(t), bf16>(s);
    else step_floats<M, decltype(t), float>(s);
  });
}

}  // namespace

EXPORT int lowprec_adamw(void* weight, void* grad, i64 type, void* first, void* second, float* first_scale,
                         float* second_scale, i64 state_bits, bf16* carry, i64 stochastic, i64 rows, i64 width,
                         i64 offset, i64 key, double grad_scale, double gain1,
                         double gain2, double step_size, double inverse_root_correction, double eps, double decay) {
  const Step s{weight, grad, first, second, first_scale, second_scale, carry, rows, width, offset,
               (uint64_t)key, (float)grad_scale, (float)gain1,
               (float)gain2, (float)step_size, (float)inverse_root_correction, (float)eps, (float)decay};
  if (carry) step<KAHAN>(s, type, state_bits);
  else if (stochastic) step<ROUND_STOCHASTIC>(s, type, state_bits);
  else step<ROUND_NEAREST>(s, type, state_bits);
  return OK;
}
