// Runs a decoder's layers on a few tokens in one call. kernels/program.py writes the instructions, and checks them.
#include "activations.h"
#include "panels.h"

namespace {

enum Op { LOOKUP, NORM, PROJECT, ACTIVATE, ATTEND };

// `from` and `to` are columns of the work matrix, which has a row of fp32 for each token.
struct Instruction {
  i64 op, from, from_width, to, to_width, add;
  union {
    struct { i64 type, codes, factors, bias, rows, by_position; } matrix;
    struct { i64 gain, bias, width, centred; } norm;
    struct { i64 gelu; } activation;
    struct { i64 cached_before, key_heads, width, window, angles, turned; } attention;
  };
  double scale, limit;  // a norm's epsilon, or a soft cap
};

struct Token {
  i64 id, position, slot, capacity;  // the last two say which cache is its sequence's, and how many positions that has
};

struct Machine {
  const char* const* tensors;
  float* work;
  i64 stride;
  const Token* tokens;
  i64 count;
  // Each is [layer][key head][keys, values]. Keys lie in panels of positions; values in rows padded to whole panels.
  void* const* caches;
  i64 cache_type;

  const float* floats(i64 index) const { return (const float*)tensors[index]; }
  PanelMatrix matrix(const Instruction& s, i64 depth) const {
    return {tensors[s.matrix.codes], (const fp16*)tensors[s.matrix.factors], s.matrix.type, s.matrix.rows, depth};
  }
  template <class Body> void each_token(const Instruction& s, Body body) const {
    parallel_ranges(count, TOKENS, [&](i64 begin, i64 end) {
      for (i64 t = begin; t < end; t++) body(tokens[t], work + t * stride + s.from, work + t * stride + s.to);
    });
  }

  Status lookup(const Instruction& s) const {
    const PanelMatrix table = matrix(s, s.to_width);
    for (i64 t = 0; t < count; t++) {
      float* out = work + t * stride + s.to;
      const i64 row = s.matrix.by_position ? tokens[t].position : tokens[t].id;
      const bool known = table.read_row(row, [&](i64 i, F values, i64 n) {
        store(out + i, (s.add ? load(out + i, n) : F{}) + values * (float)s.scale, n);
      });
      if (!known) return UNKNOWN_KIND;
    }
    return OK;
  }

  Status project(const Instruction& s) const {
    const Projection job{work + s.from, work + s.to, stride, count, floats(s.matrix.bias), (float)s.scale, s.add != 0};
    return matrix(s, s.from_width).project(job);
  }

  void norm(const Instruction& s) const {
    const float *gain = floats(s.norm.gain), *bias = floats(s.norm.bias);
    const i64 width = s.norm.width;
    each_token(s, [&](const Token&, const float* x, float* out) {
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
  }

  void activation(const Instruction& s) const {
    const bool gated = s.from_width > s.to_width, gelu = s.activation.gelu;
    each_token(s, [=](const Token&, const float* x, float* out) {
      for_vectors(0, s.to_width, VECTOR_BODY(i, n) {
        const F y = activate(load(x + i, n), gelu);
        store(out + i, gated ? y * load(x + s.to_width + i, n) : y, n);
      });
    });
  }

  // One key head's planes in the cache of a token's sequence.
  template <class T> struct Planes {
    T *keys, *values;
  };
  template <class T> Planes<T> planes(const Instruction& s, const Token& token, i64 head) const {
    const i64 padded = round_up(s.attention.width, PANEL);
    T* keys = (T*)caches[token.slot] + (s.attention.cached_before + 2 * head * padded) * token.capacity;
    return {keys, keys + padded * token.capacity};
  }

  // Turns the queries and keys, and puts the keys and values in the cache. The input holds the three in that order.
  template <class T> void remember(const Instruction& s) const {
    const auto a = s.attention;
    const i64 heads = s.to_width / a.width, padded = round_up(a.width, PANEL), half = a.turned / 2;
    each_token(s, [&](const Token& token, float* x, float*) {
      const float *cosines = x - s.from + a.angles, *sines = cosines + half;
      for (float* head = x; head < x + (heads + a.key_heads) * a.width; head += a.width)
        for_vectors(0, half, VECTOR_BODY(i, n) {
          const F low = load(head + i, n), high = load(head + half + i, n);
          const F cos = load(cosines + i, n), sin = load(sines + i, n);
          store(head + i, low * cos - high * sin, n);
          store(head + half + i, high * cos + low * sin, n);
        });
      for (i64 head = 0; head < a.key_heads; head++) {
        const float *key = x + (heads + head) * a.width, *value = key + a.key_heads * a.width;
        const Planes<T> cache = planes<T>(s, token, head);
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
  template <class T> void attend_run(const Instruction& s, i64 begin, i64 end, i64 head, float* memory) const {
    const auto a = s.attention;
    const i64 group = s.to_width / a.width / a.key_heads, rows = (end - begin) * group;
    const i64 padded = round_up(a.width, PANEL), last = tokens[end - 1].position + 1, row_floats = score_floats(last);
    auto oldest = [&](i64 t) { return a.window ? greater<i64>(0, tokens[t].position + 1 - a.window) : 0; };
    auto place = [&](i64 row) { return work + (begin + row / group) * stride + (head * group + row % group) * a.width; };
    const i64 first = oldest(begin) / PANEL * PANEL;
    const Planes<T> cache = planes<T>(s, tokens[begin], head);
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

  // Of a row of scores. The extra panel keeps long rows from all mapping to one cache set.
  static i64 score_floats(i64 positions) { return round_up(positions, PANEL) + PANEL; }

  template <class T> Status attend(const Instruction& s) const {
    remember<T>(s);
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
      attend_run<T>(s, starts[run], starts[run + 1], task % a.key_heads, memory + worker * own_floats);
    });
    return OK;
  }

  Status run(const Instruction& s) const {
    switch (s.op) {
      case LOOKUP: return lookup(s);
      case NORM: return norm(s), OK;
      case PROJECT: return project(s);
      case ACTIVATE: return activation(s), OK;
      case ATTEND: return cache_type == BF16 ? attend<bf16>(s) : attend<fp16>(s);
    }
    return UNKNOWN_KIND;
  }
};

}  // namespace

EXPORT int lowprec_panel_rows(i64* rows) {
  *rows = PANEL;
  return OK;
}

EXPORT int lowprec_run(const Instruction* program, i64 length, const char* const* tensors, float* work, i64 stride,
                       const Token* tokens, i64 count, void* const* caches, i64 cache_type) {
  const Machine machine{tensors, work, stride, tokens, count, caches, cache_type};
  for (i64 i = 0; i < length; i++)
    if (const Status status = machine.run(program[i])) return status;
  return OK;
}
