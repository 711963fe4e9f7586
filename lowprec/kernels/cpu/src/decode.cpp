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
    struct { i64 layer, key_heads, width, window, angles, turned; } attention;
  };
  double scale, limit;  // a norm's epsilon, or a soft cap
};

struct Token {
  i64 id, position, slot;
};

struct Machine {
  const char* const* tensors;
  float* work;
  i64 stride;
  const Token* tokens;
  i64 count;
  // [layer][slot][key head][keys, values]. Keys lie in panels of positions; values in rows padded to whole panels.
  void* cache;
  i64 cache_type, slots, capacity;
  const float* angles;  // [kind][position][cosines, sines]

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

  // The input holds queries, keys and values, in that order.
  template <class T> Status attend(const Instruction& s) const {
    const auto a = s.attention;
    const i64 heads = s.to_width / a.width, group = heads / a.key_heads, padded = round_up(a.width, PANEL), half = a.turned / 2;
    auto keys_of = [&](i64 slot, i64 head) { return (T*)cache + ((a.layer * slots + slot) * a.key_heads + head) * 2 * capacity * padded; };
    each_token(s, [&](const Token& token, float* x, float*) {
      const float* cos = angles + (a.angles * capacity + token.position) * a.turned;
      for (float* head = x; head < x + (heads + a.key_heads) * a.width; head += a.width)
        for_vectors(0, half, VECTOR_BODY(i, n) {
          const F low = load(head + i, n), high = load(head + half + i, n), c = load(cos + i, n), sin = load(cos + half + i, n);
          store(head + i, low * c - high * sin, n), store(head + half + i, high * c + low * sin, n);
        });
      for (i64 head = 0; head < a.key_heads; head++) {
        const float *key = x + (heads + head) * a.width, *value = key + a.key_heads * a.width;
        T* keys = keys_of(token.slot, head);
        T* column = keys + token.position / PANEL * PANEL * a.width + token.position % PANEL;
        for_vectors(0, a.width, VECTOR_BODY(i, n) {
          T rounded[W];
          store(rounded, load(key + i, n));
          for (i64 j = 0; j < n; j++) column[(i + j) * PANEL] = rounded[j];
          store(keys + (capacity + token.position) * padded + i, load(value + i, n), n);
        });
      }
    });

    // A task is one key head for a run of one sequence's tokens; its rows are those tokens' query heads.
    const i64 longest = greater<i64>(1, 3 * TOKENS / group), rows = longest * group, row_floats = capacity + PANEL;
    const i64 own_floats = round_up(rows * (row_floats + padded + 1), W), threads = thread_count();
    float* memory = (float*)scratch(4 * own_floats * threads + 8 * (count + 1));
    if (!memory) return OUT_OF_MEMORY;
    i64 *starts = (i64*)(memory + own_floats * threads), runs = 0;
    for (i64 t = 0; t < count; t++)
      if (!t || tokens[t].slot != tokens[t - 1].slot || t - starts[runs - 1] == longest) starts[runs++] = t;
    starts[runs] = count;
    parallel(runs * a.key_heads, [&](i64 task, i64 worker) {
      const i64 begin = starts[task / a.key_heads], end = starts[task / a.key_heads + 1], head = task % a.key_heads;
      const i64 used = (end - begin) * group, last = tokens[end - 1].position + 1;
      auto oldest = [&](i64 t) { return a.window ? greater<i64>(0, tokens[t].position + 1 - a.window) : 0; };
      auto place = [&](i64 row) { return work + (begin + row / group) * stride + (head * group + row % group) * a.width; };
      const i64 first = oldest(begin) / PANEL * PANEL;
      const T *keys = keys_of(tokens[begin].slot, head), *values = keys + capacity * padded;
      float *scores = memory + worker * own_floats, *queries = scores + rows * row_floats, *inverses = queries + rows * padded;
      for (i64 row = 0; row < used; row++) memcpy(queries + row * padded, place(row) + s.from, 4 * a.width);
      F sums[2 * TOKENS];
      for (i64 key = first; key < last; key += PANEL)
        in_tiles(used, [&](i64 row, auto n) {
          dense_tile<n.value>(queries + row * padded, padded, keys + key * a.width, PANEL, a.width, sums);
          for (i64 r = 0; r < n.value; r++) memcpy(scores + (row + r) * row_floats + key, sums + 2 * r, 4 * PANEL);
        });
      for (i64 row = 0; row < used; row++) {
        const i64 t = begin + row / group;
        inverses[row] = exponentiate(scores + row * row_floats + first, nullptr, round_up(last, W) - first, oldest(t) - first,
                                     tokens[t].position + 1 - first, s.scale, s.limit);
      }
      for (i64 column = 0; column < a.width; column += PANEL)
        in_tiles(used, [&](i64 row, auto n) {
          dense_tile<n.value>(scores + row * row_floats + first, row_floats, values + first * padded + column, padded, last - first, sums);
          for (i64 r = 0; r < n.value; r++)
            for_vectors(column, lesser(a.width, column + PANEL), VECTOR_BODY(i, lanes) {
              store(place(row + r) + s.to + i, sums[2 * r + i / W % 2] * inverses[row + r], lanes);
            });
        });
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
                       const Token* tokens, i64 count, void* cache, i64 cache_type, i64 slots, i64 capacity, const float* angles) {
  const Machine machine{tensors, work, stride, tokens, count, cache, cache_type, slots, capacity, angles};
  for (i64 i = 0; i < length; i++)
    if (const Status status = machine.run(program[i])) return status;
  return OK;
}
