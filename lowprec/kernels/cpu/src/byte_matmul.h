#pragma once
#include "dtypes.h"
#include "runtime.h"

// out = x @ matrix.T + bias, for contiguous rows and a quantized matrix in panels.
struct ByteProduct {
  const char* codes;
  const fp16* factors;
  i64 type, rows, depth;
  const float* x;
  i64 tokens;
  const float* bias;
  float* out;

  bool applies() const;  // on x86, to the formats that have no offset
  Status run() const;
};
