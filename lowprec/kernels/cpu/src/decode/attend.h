// Causal attention over a 16-bit cache.
#pragma once
#include "machine.h"

// Of a row of scores. The extra panel keeps long rows from all mapping to one cache set.
static i64 score_floats(i64 positions) { return round_up(positions, PANEL) + PANEL; }

// One key head's planes in the cache of a token's sequence. Keys lie in panels of positions, and values in rows that
// are padded to whole panels.
template <class T> struct Planes {
  T *keys, *values;
};
template <class T> static Planes<T> planes(const Machine& m, const Instruction& s, const Token& token, i64 head) {
  const i64 padded = round_up(s.attention.width, PANEL);
  T* keys = (T*)m.memories[token.slot].cache + (s.attention.cached_before + 2 * head * padded) * token.capacity;
  return {keys, keys + padded * token.capacity};
}

// Turns the queries and keys, and puts the keys and values in the cache. The input holds the three in that order, or
// only queries if the layer reads another's cache.
template <class T> static void remember(const Machine& m, const Instruction& s) {
  const auto a = s.attention;
  const i64 heads = s.to_width / a.width, padded = round_up(a.width, PANEL), half = a.turned / 2;
  const i64 key_heads = s.from_width > s.to_width ? a.key_heads : 0;
  m.each_token(s, [&](const Token& token, float* x, float*) {
    const float *cosines = x - s.from + a.angles, *sines = cosines + half;
    for (float* head = x; head < x + (heads + key_heads) * a.width; head += a.width)
      for_vectors(0, half, VECTOR_BODY(i, n) {
        const F low = load(head + i, n), high = load(head + half + i, n);
        const F cos = load(cosines + i, n), sin = load(sines + i, n);
        store(head + i, low * cos - high * sin, n);
        store(head + half + i, high * cos + low * sin, n);
      });
    for (i64 head = 0; head < key_heads; head++) {
      const float *key = x + (heads + head) * a.width, *value = key + a.key_heads * a.width;
      const Planes<T> cache = planes<T>(m, s, token, head);
      T* column = cache.keys + token.position / PANEL * PANEL * a.width + token.position % PANEL;
      for_vectors(0, a.width, VECTOR_BODY(i, n) {
        T rounded[W];
        store(rounded, load(key + i, n));
        for (i64 j = 0; j < n; j++) column[(i + j) * PANEL] = rounded[j];
        store(cache.values + token.position * padded + i, load(value + i, n), n);
      });
    }
  });
}

// One key head for the tokens [begin, end) of one sequence. Its rows are those tokens' query heads.
template <class T>
static void attend_run(const Machine& m, const Instruction& s, i64 begin, i64 end, i64 head, float* memory) {
  const Token* tokens = m.tokens;
  const auto a = s.attention;
  const i64 group = s.to_width / a.width / a.key_heads, rows = (end - begin) * group;
  const i64 padded = round_up(a.width, PANEL), last = tokens[end - 1].position + 1, row_floats = score_floats(last);
  auto oldest = [&](i64 t) { return a.window ? greater<i64>(0, tokens[t].position + 1 - a.window) : 0; };
  auto place = [&](i64 row) { return m.row(begin + row / group) + (head * group + row % group) * a.width; };
  const i64 first = oldest(begin) / PANEL * PANEL;
  const Planes<T> cache = planes<T>(m, s, tokens[begin], head);
  float *scores = memory, *queries = scores + rows * row_floats, *inverses = queries + rows * padded;
  for (i64 row = 0; row < rows; row++) memcpy(queries + row * padded, place(row) + s.from, 4 * a.width);

  F sums[2 * TOKENS];
  for (i64 key = first; key < last; key += PANEL)
    in_tiles(rows, [&](i64 row, auto n) {
      dense_tile<n.value>(queries + row * padded, padded, cache.keys + key * a.width, PANEL, a.width, sums);
      for (i64 r = 0; r < n.value; r++) memcpy(scores + (row + r) * row_floats + key, sums + 2 * r, 4 * PANEL);
    });
  for (i64 row = 0; row < rows; row++) {
    const i64 t = begin + row / group, low = oldest(t) - first, high = tokens[t].position + 1 - first;
    float* own = scores + row * row_floats + first;
    inverses[row] = exponentiate(own, nullptr, round_up(last, W) - first, low, high, s.scale, s.limit);
  }
  for (i64 column = 0; column < a.width; column += PANEL)
    in_tiles(rows, [&](i64 row, auto n) {
      const T* values = cache.values + first * padded + column;
      dense_tile<n.value>(scores + row * row_floats + first, row_floats, values, padded, last - first, sums);
      for (i64 r = 0; r < n.value; r++)
        for_vectors(column, lesser(a.width, column + PANEL), VECTOR_BODY(i, lanes) {
          store(place(row + r) + s.to + i, sums[2 * r + i / W % 2] * inverses[row + r], lanes);
        });
    });
}

template <class T> static Status attend(const Machine& m, const Instruction& s) {
  remember<T>(m, s);
  const Token* tokens = m.tokens;
  const i64 count = m.count;
  const auto a = s.attention;
  const i64 group = s.to_width / a.width / a.key_heads, longest_run = greater<i64>(1, 3 * TOKENS / group);
  i64 positions = 0;
  for (i64 t = 0; t < count; t++) positions = greater(positions, tokens[t].position + 1);
  const i64 row_floats = score_floats(positions) + round_up(a.width, PANEL) + 1;
  const i64 own_floats = round_up(longest_run * group * row_floats, W), threads = thread_count();
  float* memory = (float*)scratch(4 * own_floats * threads + 8 * (count + 1));
  if (!memory) return OUT_OF_MEMORY;
  i64 *starts = (i64*)(memory + own_floats * threads), runs = 0;
  for (i64 t = 0; t < count; t++)
    if (!t || tokens[t].slot != tokens[t - 1].slot || t - starts[runs - 1] == longest_run) starts[runs++] = t;
  starts[runs] = count;
  parallel(runs * a.key_heads, [&](i64 task, i64 worker) {
    const i64 run = task / a.key_heads;
    attend_run<T>(m, s, starts[run], starts[run + 1], task % a.key_heads, memory + worker * own_floats);
  });
  return OK;
}
