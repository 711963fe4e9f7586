// An encoder's layers between the matmuls. Each reads and writes its storage type once and computes in fp32.
#include "dropout.h"
#include "runtime.h"

namespace {

// x times the normal distribution's CDF, whose tail is Abramowitz and Stegun's 26.2.17, within 1e-7.
INLINE F gelu(F x, F* slope = nullptr) {
  const F density = vexp(x * x * -0.5f) * 0.3989422804f, t = 1.0f / fmadd(vabs(x), splat(0.2316419f), splat(1.0f));
  constexpr float terms[] = {-1.821255978f, 1.781477937f, -0.356563782f, 0.319381530f};
  F series = splat(1.330274429f);
  UNROLL for (float term : terms) series = fmadd(series, t, splat(term));
  const F tail = density * (series * t), cdf = x < 0.0f ? tail : 1.0f - tail;
  if (slope) *slope = fmadd(x, density, cdf);
  return x * cdf;
}

struct Norm {
  const void *input, *residual;
  i64 width;
  float eps;
  Dropout dropout;

  // Fills `centred` with dropout(input) + residual less its mean, and zeros up to a whole vector.
  // Returns the inverse of its standard deviation.
  template <class T> MEMBER float centre(i64 row, float* centred) const {
    F sum = {}, squares = {};
    for_vectors(0, width, VECTOR_BODY(i, count) {
      F x = dropout(load((const T*)input + row * width + i, count), row * width + i);
      if (residual) x += load((const T*)residual + row * width + i, count);
      store(centred + i, x);
      sum += x;
    });
    const float mean = sum_lanes(sum) / width;
    for_vectors(0, width, VECTOR_BODY(i, count) {
      const F x = lane_index() < (int32_t)count ? load(centred + i) - mean : F{};
      store(centred + i, x);
      squares = fmadd(x, x, squares);
    });
    return 1 / __builtin_sqrtf(sum_lanes(squares) / width + eps);
  }

  // Calls body(row, a row of work space), in tasks of `grain` rows.
  template <class Body> Status each_row(i64 rows, i64 grain, Body body) const {
    const i64 padded = round_up(width, 16);
    float* memory = (float*)scratch(4 * padded * thread_count());
    if (!memory) return OUT_OF_MEMORY;
    parallel(ceil_div(rows, grain), [&](i64 task, i64 worker) {
      for (i64 row = task * grain; row < lesser(rows, (task + 1) * grain); row++) body(row, memory + worker * padded);
    });
    return OK;
  }
};

}  // namespace

// out = layer_norm(dropout(input) + residual). The residual and the bias may be null.
EXPORT int lowprec_layer_norm(const void* input, const void* residual, const float* gain, const float* bias, void* output,
                              i64 type, i64 rows, i64 width, double eps, double rate, i64 key) {
  const Norm norm{input, residual, width, (float)eps, {rate, key}};
  Status status = OK;
  with_type(type, [&](auto t) {
    typedef decltype(t) T;
    status = norm.each_row(rows, row_grain(width), [=](i64 row, float* centred) {
      const float scale = Norm(norm).centre<T>(row, centred);
      for_vectors(0, width, [=](i64 i, i64 count) LAMBDA_INLINE {
        const F y = fmadd(load(centred + i) * scale, load(gain + i, count), bias ? load(bias + i, count) : F{});
        store((T*)output + row * width + i, y, count);
      });
    });
  });
  return status;
}

// `sums` starts at zero, and has a row for the gain and one for the bias for each `grain` rows of the input.
// sum_grad takes the gradient of the sum, and input_grad, which is null without dropout, that of the input.
EXPORT int lowprec_layer_norm_backward(const void* grad, const void* input, const void* residual, const float* gain,
                                       void* sum_grad, void* input_grad, float* sums, i64 type, i64 rows, i64 width,
                                       i64 grain, double eps, double rate, i64 key) {
  const Norm shared{input, residual, width, (float)eps, {rate, key}};
  Status status = OK;
  with_type(type, [&](auto t) {
    typedef decltype(t) T;
    status = shared.each_row(rows, grain, [=](i64 row, float* centred) {
      const Norm norm = shared;  // a copy that stores cannot alias
      const float scale = norm.centre<T>(row, centred);
      const T* upstream = (const T*)grad + row * width;
      float *for_gain = sums + row / grain * 2 * width, *for_bias = for_gain + width;
      F total = {}, dot = {};
      for_vectors(0, width, VECTOR_BODY(i, count) {
        const F g = load(upstream + i, count), product = g * (load(centred + i) * scale);
        total = fmadd(g, load(gain + i, count), total), dot = fmadd(product, load(gain + i, count), dot);
        store(for_gain + i, load(for_gain + i, count) + product, count);
        store(for_bias + i, load(for_bias + i, count) + g, count);
      });
      const float mean = sum_lanes(total) / width, along = sum_lanes(dot) / width * scale;
      for_vectors(0, width, VECTOR_BODY(i, count) {
        const F g = (load(upstream + i, count) * load(gain + i, count) - mean - load(centred + i) * along) * scale;
        store((T*)sum_grad + row * width + i, g, count);
        if (input_grad) store((T*)input_grad + row * width + i, norm.dropout(g, row * width + i), count);
      });
    });
  });
  return status;
}

// out = gelu(x), or with `grad` its gradient.
EXPORT int lowprec_gelu(const void* x, const void* grad, void* out, i64 type, i64 size) {
  with_type(type, [&](auto t) {
    typedef decltype(t) T;
    parallel_ranges(size, ELEMENT_GRAIN, [&](i64 begin, i64 end) {
      for_vectors(begin, end, [=](i64 i, i64 count) LAMBDA_INLINE {
        F slope, y = gelu(load((const T*)x + i, count), &slope);
        store((T*)out + i, grad ? slope * load((const T*)grad + i, count) : y, count);
      });
    });
  });
  return OK;
}

EXPORT int lowprec_dropout(const void* x, void* out, i64 type, i64 size, double rate, i64 key) {
  const Dropout dropout(rate, key);
  with_type(type, [&](auto t) {
    typedef decltype(t) T;
    parallel_ranges(size, ELEMENT_GRAIN, [&](i64 begin, i64 end) {
      for_vectors(begin, end, [=](i64 i, i64 count) LAMBDA_INLINE {
        store((T*)out + i, dropout(load((const T*)x + i, count), i), count);
      });
    });
  });
  return OK;
}
