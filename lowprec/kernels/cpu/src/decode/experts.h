// A mixture of experts. Only the matrices of those that some token chose are read.
#pragma once
#include "machine.h"

// From a score for each expert, which is overwritten, to the chosen ones' numbers and then their weights.
static Status route(const Machine& m, const Instruction& s) {
  const auto a = s.route;
  const i64 experts = s.from_width, used = s.to_width / 2;
  const float *bias = m.floats(a.bias), *gains = m.floats(a.gains);
  m.each_token(s, [&](const Token&, float* scores, float* chosen) {
    float peak = scores[0], all = 0, kept = 0, *weights = chosen + used;
    for (i64 e = 1; e < experts; e++) peak = greater(peak, scores[e]);
    for_vectors(0, experts, VECTOR_BODY(i, n) {
      store(scores + i, a.sigmoid ? vsigmoid(load(scores + i, n)) : vexp(load(scores + i, n) - peak), n);
    });
    for (i64 e = 0; e < experts; e++) all += scores[e];
    auto merit = [&](i64 e) { return bias ? scores[e] + bias[e] : scores[e]; };
    for (i64 place = 0; place < used; place++) {
      i64 best = 0;  // even if the scores are NaN, which then reaches the result as a weight
      for (i64 e = 1; e < experts; e++) best = merit(e) > merit(best) ? e : best;
      chosen[place] = best, kept += weights[place] = scores[best];
      scores[best] = -__builtin_inff();
    }
    const float total = a.normalized ? kept : a.sigmoid ? 1 : all;
    for (i64 place = 0; place < used; place++) weights[place] *= gains[(i64)chosen[place]] / total;
  });
  return OK;
}

// Gives each choice of each token a row, so that an expert's rows are together and begin a tile. Returns the shares.
static i64 sort_choices(const Machine& m, const Instruction& s, i64* next_row, Share* shares, i64* rows) {
  const auto a = s.experts;
  auto expert_of = [&](i64 choice) { return (i64)m.row(choice / a.used)[a.choices + choice % a.used]; };
  memset(next_row, 0, sizeof(i64) * a.count);
  for (i64 choice = 0; choice < m.count * a.used; choice++) next_row[expert_of(choice)]++;
  i64 share_count = 0;
  for (i64 expert = 0, first = 0; expert < a.count; expert++) {
    const i64 tokens = next_row[expert];
    if (tokens) shares[share_count++] = {expert, first, tokens};
    next_row[expert] = first, first += round_up(tokens, TOKENS);
  }
  for (i64 choice = 0; choice < m.count * a.used; choice++) rows[choice] = next_row[expert_of(choice)]++;
  return share_count;
}

// out (+)= the weighted sum of each token's experts, which are gated feed-forward parts.
static Status run_experts(const Machine& m, const Instruction& s) {
  const auto a = s.experts;
  const i64 width = s.from_width, inner = a.up.rows / 2, choices = m.count * a.used;
  // A row holds a token's input and then its inner values. The result replaces the input.
  const i64 inner_at = round_up(width, W), stride = round_up(inner_at + 2 * inner, W);
  const i64 height = choices + lesser(choices, a.count) * (TOKENS - 1);
  const i64 table_bytes = round_up(4 * height * stride, sizeof(i64));
  float* table = (float*)scratch(table_bytes + sizeof(i64) * (choices + a.count) + sizeof(Share) * a.count, OUTER);
  if (!table) return OUT_OF_MEMORY;
  i64 *rows = (i64*)((char*)table + table_bytes), *next_row = rows + choices;
  Share* shares = (Share*)(next_row + a.count);
  const i64 share_count = sort_choices(m, s, next_row, shares, rows);
  auto each_choice = [&](auto body) {
    parallel_ranges(choices, TOKENS * a.used, [&](i64 begin, i64 end) {
      for (i64 choice = begin; choice < end; choice++) body(choice / a.used, choice % a.used, table + rows[choice] * stride);
    });
  };

  each_choice([&](i64 t, i64, float* row) { memcpy(row, m.row(t) + s.from, 4 * width); });
  const Projection up{table, table + inner_at, stride, shares, share_count, nullptr, 1, false};
  if (const Status status = m.matrix(a.up, width).project(up)) return status;
  each_choice([&](i64, i64, float* row) {
    float* gate = row + inner_at;
    for_vectors(0, inner, VECTOR_BODY(i, n) {
      store(gate + i, apply(a.function, load(gate + i, n)) * load(gate + inner + i, n), n);
    });
  });
  const Projection down{table + inner_at, table, stride, shares, share_count, nullptr, 1, false};
  if (const Status status = m.matrix(a.down, inner).project(down)) return status;
  each_choice([&](i64 t, i64 place, const float* row) {  // a token's choices fall to one task, in order
    float* out = m.row(t) + s.to;
    const F weight = splat(m.row(t)[a.choices + a.used + place] * (float)s.scale);
    for_vectors(0, width, VECTOR_BODY(i, n) {
      store(out + i, fmadd(load(row + i, n), weight, s.add || place ? load(out + i, n) : F{}), n);
    });
  });
  return OK;
}
