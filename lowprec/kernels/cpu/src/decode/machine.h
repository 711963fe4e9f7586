// The instructions of a decoder, and what they work on. kernels/program.py writes them, and checks every size.
#pragma once
#include "../activations.h"
#include "../panels.h"

enum Op { LOOKUP, NORM, PROJECT, MULTIPLY, ATTEND, CONVOLVE, DELTA_RULE, ROUTE, EXPERTS };
enum Function { SILU, GELU, SIGMOID, IDENTITY };

// Tensors go by their index in the machine's list, where 0 is none.
struct MatrixFields {
  i64 type, codes, factors, rows;
};

// `from`, `to` and the other places are columns of the work matrix, which has a row of fp32 for each token.
struct Instruction {
  i64 op, from, from_width, to, to_width, add;
  union {
    struct { MatrixFields table; i64 by_position; } lookup;
    struct { MatrixFields matrix; i64 bias; } product;
    struct { i64 gain, bias, width, centred; } norm;
    struct { i64 function, other, other_width; } multiply;
    struct { i64 cached_before, key_heads, width, window, angles, turned; } attention;
    struct { i64 state_before, taps, length, function; } convolution;
    struct { i64 state_before, key_heads, key_width, value_heads, gates, rates, offsets; } delta;
    struct { i64 sigmoid, normalized, bias, gains; } route;
    struct { MatrixFields up, down; i64 count, choices, used, function; } experts;
  };
  double scale, limit;  // a norm's epsilon, or a soft cap
};

struct Token {
  i64 id, position, slot, capacity;  // the last two say which memory is its sequence's, and how many positions that has
};

// What a sequence remembers.
struct Memory {
  void* cache;   // [attention layer][key head][keys, values]
  float* state;  // of each recurrent layer in turn
};

struct Machine {
  const char* const* tensors;
  float* work;
  i64 stride;
  const Token* tokens;  // those of a sequence are together, and in order
  i64 count;
  const Memory* memories;
  i64 cache_type;

  float* row(i64 token) const { return work + token * stride; }
  const float* floats(i64 index) const { return (const float*)tensors[index]; }
  PanelMatrix matrix(const MatrixFields& m, i64 depth) const {
    return {tensors[m.codes], (const fp16*)tensors[m.factors], m.type, m.rows, depth};
  }
  // Calls body(token, its input, its output).
  template <class Body> void each_token(const Instruction& s, Body body) const {
    parallel_ranges(count, TOKENS, [&](i64 begin, i64 end) {
      for (i64 t = begin; t < end; t++) body(tokens[t], row(t) + s.from, row(t) + s.to);
    });
  }
};

INLINE F apply(i64 function, F x) {
  return function == IDENTITY ? x : function == SIGMOID ? vsigmoid(x) : activate(x, function == GELU);
}
