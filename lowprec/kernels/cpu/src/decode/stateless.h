// The instructions whose result for a token depends on that token alone.
#pragma once
#include "machine.h"

static Status lookup_rows(const Machine& m, const Instruction& s) {
  const PanelMatrix table = m.matrix(s.lookup.table, s.to_width);
  for (i64 t = 0; t < m.count; t++) {
    float* out = m.row(t) + s.to;
    const i64 row = s.lookup.by_position ? m.tokens[t].position : m.tokens[t].id;
    const bool known = table.read_row(row, [&](i64 i, F values, i64 n) {
      store(out + i, (s.add ? load(out + i, n) : F{}) + values * (float)s.scale, n);
    });
    if (!known) return UNKNOWN_KIND;
  }
  return OK;
}

static Status project(const Machine& m, const Instruction& s) {
  const Share all{0, 0, m.count};
  const float* bias = m.floats(s.product.bias);
  const Projection job{m.work + s.from, m.work + s.to, m.stride, &all, 1, bias, (float)s.scale, s.add != 0};
  return m.matrix(s.product.matrix, s.from_width).project(job);
}

static Status norm(const Machine& m, const Instruction& s) {
  const float *gain = m.floats(s.norm.gain), *bias = m.floats(s.norm.bias);
  const i64 width = s.norm.width;
  m.each_token(s, [&](const Token&, const float* x, float* out) {
    for (const float* end = x + s.to_width; x < end; x += width, out += width) {
      F sum = {}, squares = {};
      if (s.norm.centred) for_vectors(0, width, VECTOR_BODY(i, n) { sum += load(x + i, n); });
      const float mean = sum_lanes(sum) / width;
      for_vectors(0, width, VECTOR_BODY(i, n) {
        const F centred = lane_index() < (int32_t)n ? load(x + i, n) - mean : F{};
        squares = fmadd(centred, centred, squares);
      });
      const float scale = 1 / __builtin_sqrtf(sum_lanes(squares) / width + (float)s.limit);
      for_vectors(0, width, VECTOR_BODY(i, n) {
        const F y = fmadd((load(x + i, n) - mean) * scale, load(gain + i, n), bias ? load(bias + i, n) : F{});
        store(out + i, s.add ? y + load(out + i, n) : y, n);
      });
    }
  });
  return OK;
}

// out (+)= function(x) * other * scale. `other` is as wide as x, or one number, or absent.
static Status multiply(const Machine& m, const Instruction& s) {
  const auto a = s.multiply;
  m.each_token(s, [&](const Token&, const float* x, float* out) {
    const float* other = x - s.from + a.other;
    const bool is_vector = a.other_width > 1;
    const float scale = (float)s.scale * (a.other_width == 1 ? *other : 1);
    for_vectors(0, s.to_width, VECTOR_BODY(i, n) {
      F y = apply(a.function, load(x + i, n)) * scale;
      if (is_vector) y *= load(other + i, n);
      store(out + i, s.add ? y + load(out + i, n) : y, n);
    });
  });
  return OK;
}
