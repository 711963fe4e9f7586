// Layers that carry a state of fixed size from token to token. A sequence's first token starts it afresh.
#pragma once
#include "machine.h"

// Each column, in place, as a weighted sum of its last `length` values. The state is all but the newest of those.
static Status convolve(const Machine& m, const Instruction& s) {
  constexpr i64 TASK = 1 << 14;  // values
  const auto a = s.convolution;
  const i64 width = s.to_width, kept = a.length - 1;
  const float* taps = m.floats(a.taps);  // [length][width], oldest first
  parallel_ranges(width, round_up(ceil_div(TASK, m.count), 16), [&](i64 begin, i64 end) {
    for (i64 t = 0; t < m.count; t++) {
      float *x = m.row(t) + s.to, *state = m.memories[m.tokens[t].slot].state + a.state_before;
      const bool is_first = m.tokens[t].position == 0;
      for_vectors(begin, end, VECTOR_BODY(i, n) {
        F newer = load(x + i, n), sum = newer * load(taps + kept * width + i, n);
        for (i64 age = kept - 1; age >= 0; age--) {
          const F older = is_first ? F{} : load(state + age * width + i, n);
          store(state + age * width + i, newer, n);
          sum = fmadd(older, load(taps + age * width + i, n), sum);
          newer = older;
        }
        store(x + i, apply(a.function, sum), n);
      });
    }
  });
  return OK;
}

// A head's state is a matrix from keys to values. It lies in strips of value columns, each of which stays in the
// nearest cache while a run of tokens goes through it. Program.delta_rule pads the state to whole strips.
constexpr i64 STRIP_VECTORS = 4, STRIP = STRIP_VECTORS * W;

struct DeltaStep {
  const float *query, *key, *value;
  float* out;
  float decay, rate, overlap;  // the last is the query's product with the key
};

// The state fades by `decay`, and what it gives for the key moves towards the value at `rate`. Then the query reads it.
INLINE void delta_step(float* strip, i64 key_width, i64 first, i64 end, const DeltaStep& step) {
  F recalled[STRIP_VECTORS] = {}, answer[STRIP_VECTORS] = {}, change[STRIP_VECTORS];
  for (i64 k = 0; k < key_width; k++) {
    const F key = splat(step.key[k]), query = splat(step.query[k]);
    UNROLL for (i64 v = 0; v < STRIP_VECTORS; v++) {
      const F held = load(strip + k * STRIP + v * W);
      recalled[v] = fmadd(key, held, recalled[v]), answer[v] = fmadd(query, held, answer[v]);
    }
  }
  UNROLL for (i64 v = 0; v < STRIP_VECTORS; v++) {
    const i64 column = first + v * W, lanes = greater<i64>(0, lesser(W, end - column));
    const F value = lanes == W ? load(step.value + column) : load(step.value + column, lanes);
    change[v] = (value - recalled[v] * step.decay) * step.rate;
    const F result = fmadd(change[v], splat(step.overlap), answer[v] * step.decay);
    lanes == W ? store(step.out + column, result) : store(step.out + column, result, lanes);
  }
  for (i64 k = 0; k < key_width; k++) {
    const F key = splat(step.key[k]);
    UNROLL for (i64 v = 0; v < STRIP_VECTORS; v++) {
      float* held = strip + k * STRIP + v * W;
      store(held, fmadd(key, change[v], load(held) * step.decay));
    }
  }
}

// The input holds queries, keys and values; `gates` a rate for each value head, then a time step for each.
static Status delta_rule(const Machine& m, const Instruction& s) {
  const auto a = s.delta;
  const i64 value_width = s.to_width / a.value_heads, strips = ceil_div(value_width, STRIP);
  const i64 all_keys = a.key_heads * a.key_width, strip_floats = a.key_width * STRIP;
  auto* steps = (DeltaStep*)scratch(sizeof(DeltaStep) * m.count * a.value_heads);
  if (!steps) return OUT_OF_MEMORY;
  parallel(a.value_heads, [&](i64 head, i64) {
    DeltaStep* own = steps + head * m.count;
    for (i64 t = 0; t < m.count; t++) {
      const float *x = m.row(t) + s.from, *gates = m.row(t) + a.gates + head;
      const float *query = x + head / (a.value_heads / a.key_heads) * a.key_width, *key = query + all_keys;
      F overlap = {};
      for_vectors(0, a.key_width, VECTOR_BODY(i, n) { overlap = fmadd(load(query + i, n), load(key + i, n), overlap); });
      const float raw = gates[a.value_heads] + m.floats(a.offsets)[head];
      const float time = raw > 20 ? raw : __builtin_log1pf(__builtin_expf(raw));  // softplus
      const float decay = vexp(splat(m.floats(a.rates)[head] * time))[0], rate = vsigmoid(splat(*gates))[0];
      const float* value = x + 2 * all_keys + head * value_width;
      own[t] = {query, key, value, m.row(t) + s.to + head * value_width, decay, rate, sum_lanes(overlap)};
    }
    for (i64 strip = 0; strip < strips; strip++)
      for (i64 t = 0; t < m.count; t++) {
        float* state = m.memories[m.tokens[t].slot].state + a.state_before + (head * strips + strip) * strip_floats;
        if (m.tokens[t].position == 0) memset(state, 0, 4 * strip_floats);
        delta_step(state, a.key_width, strip * STRIP, value_width, own[t]);
      }
  });
  return OK;
}
