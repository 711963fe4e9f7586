// The layers between the matmuls. Each reads and writes its storage type once and computes in fp32.
#include "activations.h"
#include "runtime.h"

namespace {

template <class T> INLINE float inverse_rms(const T* x, i64 width, float eps) {
  F sum = {};
  for_vectors(0, width, VECTOR_BODY(i, count) { sum = fmadd(load(x + i, count), load(x + i, count), sum); });
  return 1 / __builtin_sqrtf(sum_lanes(sum) / width + eps);
}

}  // namespace

// out = x / rms(x) * gain, row by row. With a branch, x is input + branch, which `total` takes.
EXPORT int lowprec_rms_norm(const void* input, const void* branch, void* total, const float* gain, void* output, i64 type,
                            i64 rows, i64 width, double eps) {
  with_type(type, [&](auto t) {
    parallel_ranges(rows, row_grain(width), [=](i64 begin, i64 end) {
      for (i64 row = begin; row < end; row++) {
        auto* x = (const decltype(t)*)input + row * width;
        auto* out = (decltype(t)*)output + row * width;
        if (branch) {
          auto* sum = (decltype(t)*)total + row * width;
          for_vectors(0, width, VECTOR_BODY(i, count) {
            store(sum + i, load(x + i, count) + load((const decltype(t)*)branch + row * width + i, count), count);
          });
          x = sum;
        }
        const float scale = inverse_rms(x, width, eps);
        for_vectors(0, width, VECTOR_BODY(i, count) {
          store(out + i, load(x + i, count) * scale * load(gain + i, count), count);
        });
      }
    });
  });
  return OK;
}

// gain_sums starts at zero and has a row for each `grain` rows of the input. `added` may be null.
EXPORT int lowprec_rms_norm_backward(const void* grad, const void* input, const float* gain, const void* added,
                                     void* input_grad, float* gain_sums, i64 type, i64 rows, i64 width, i64 grain, double eps) {
  with_type(type, [&](auto t) {
    typedef decltype(t) T;
    parallel_ranges(rows, grain, [=](i64 begin, i64 end) {
      float* sums = gain_sums + begin / grain * width;
      for (i64 row = begin; row < end; row++) {
        const T *x = (const T*)input + row * width, *g = (const T*)grad + row * width;
        const float scale = inverse_rms(x, width, eps);
        F dot = {};
        for_vectors(0, width, VECTOR_BODY(i, count) {
          const F product = load(g + i, count) * (load(x + i, count) * scale);
          dot = fmadd(product, load(gain + i, count), dot);
          store(sums + i, load(sums + i, count) + product, count);
        });
        const float along = sum_lanes(dot) / width * scale;
        for_vectors(0, width, VECTOR_BODY(i, count) {
          const F direct = load(g + i, count) * load(gain + i, count);
          const F own = (direct - load(x + i, count) * along) * scale;
          store((T*)input_grad + row * width + i, added ? own + load((const T*)added + row * width + i, count) : own, count);
        });
      }
    });
  });
  return OK;
}

// out = activation(gate) * up.
EXPORT int lowprec_gated(const void* gate, const void* up, void* out, i64 type, i64 size, i64 gelu) {
  with_type(type, [&](auto t) {
    typedef decltype(t) T;
    parallel_ranges(size, ELEMENT_GRAIN, [&](i64 begin, i64 end) {
      for_vectors(begin, end, [=](i64 i, i64 count) LAMBDA_INLINE {
        store((T*)out + i, activate(load((const T*)gate + i, count), gelu) * load((const T*)up + i, count), count);
      });
    });
  });
  return OK;
}

EXPORT int lowprec_gated_backward(const void* grad, const void* gate, const void* up, void* gate_grad, void* up_grad,
                                  i64 type, i64 size, i64 gelu) {
  with_type(type, [&](auto t) {
    typedef decltype(t) T;
    parallel_ranges(size, ELEMENT_GRAIN, [&](i64 begin, i64 end) {
      for_vectors(begin, end, [=](i64 i, i64 count) LAMBDA_INLINE {
        F slope, g = load((const T*)grad + i, count), active = activate(load((const T*)gate + i, count), gelu, &slope);
        store((T*)gate_grad + i, g * load((const T*)up + i, count) * slope, count);
        store((T*)up_grad + i, g * active, count);
      });
    });
  });
  return OK;
}

// x is tokens x heads x width, and cos and sin are tokens x width. Element i turns with element i + width / 2.
// `backward` applies the transposed rotation.
EXPORT int lowprec_rotary(const void* input, const void* cosines, const void* sines, void* output, i64 type, i64 tokens,
                          i64 heads, i64 width, i64 backward) {
  with_type(type, [&](auto t) {
    typedef decltype(t) T;
    parallel_ranges(tokens, row_grain(heads * width), [=](i64 begin, i64 end) {
      const i64 half = width / 2;
      for (i64 row = begin * heads; row < end * heads; row++) {
        const T *x = (const T*)input + row * width;
        const T *cos = (const T*)cosines + row / heads * width, *sin = (const T*)sines + row / heads * width;
        T* out = (T*)output + row * width;
        for_vectors(0, half, VECTOR_BODY(i, count) {
          const F low = load(x + i, count), high = load(x + half + i, count);
          const F down = -load(sin + i, count), up = load(sin + half + i, count);
          store(out + i, fmadd(low, load(cos + i, count), high * (backward ? up : down)), count);
          store(out + half + i, fmadd(high, load(cos + half + i, count), low * (backward ? down : up)), count);
        });
      }
    });
  });
  return OK;
}

// Each row's loss and, unless grad is null, its gradient times grad_scale. A cap above 0 makes the logits
// cap * tanh(logits / cap) first. The logits are overwritten.
EXPORT int lowprec_cross_entropy(float* logits, const i64* labels, float* losses, void* grad, i64 type, i64 rows,
                                 i64 width, double cap, double grad_scale) {
  const i64 padded = round_up(width, W);
  float* memory = (float*)scratch(4 * padded * thread_count());
  if (!memory) return OUT_OF_MEMORY;
  const float limit = cap, inverse_limit = cap > 0 ? 1 / cap : 0;
  parallel(rows, [=](i64 row, i64 worker) {
    float *x = logits + row * width, *powers = memory + worker * padded;
    const F lowest = splat(-__builtin_inff());
    F peak = lowest, sum = {};
    for_vectors(0, width, VECTOR_BODY(i, count) {
      F v = load(x + i, count);
      if (limit > 0) store(x + i, v = limit * vtanh(v * inverse_limit), count);
      peak = greater(peak, lane_index() < (int32_t)count ? v : lowest);
    });
    const float top = max_lane(peak);
    for_vectors(0, width, VECTOR_BODY(i, count) {
      const F power = lane_index() < (int32_t)count ? vexp(load(x + i, count) - top) : F{};
      store(powers + i, power);
      sum += power;
    });
    const float total = sum_lanes(sum), factor = grad_scale / total;
    losses[row] = __builtin_logf(total) + (top - x[labels[row]]);
    if (!grad) return;
    powers[labels[row]] -= total;
    with_type(type, [&](auto t) {
      for_vectors(0, width, VECTOR_BODY(i, count) {
        F g = load(powers + i) * factor;
        if (limit > 0) g *= 1.0f - (load(x + i, count) * inverse_limit) * (load(x + i, count) * inverse_limit);
        store((decltype(t)*)grad + row * width + i, g, count);
      });
    });
  });
  return OK;
}
