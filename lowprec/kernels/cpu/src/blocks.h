// One way to reach any storage type, and to read W elements of a row from it.
#pragma once
#include "formats/list.h"

template <class Body, class... Formats> INLINE bool with_listed(FormatList<Formats...>, i64 type, Body body) {
  return ((type == Formats::TYPE && (body(Formats{}), true)) || ...);
}

// Each calls body with a value of the C++ type that `type` names, or returns false if there is none.
template <class Body> [[nodiscard]] INLINE bool with_format(i64 type, Body body) {
  return with_listed(AllFormats{}, type, body);
}
template <class Body> [[nodiscard]] INLINE bool with_storage(i64 type, Body body) {
  if (type != FP32 && type != BF16 && type != FP16) return with_format(type, body);
  with_type(type, body);
  return true;
}

// Every block is larger than any float.
template <class T> constexpr bool IS_BLOCK = sizeof(T) > sizeof(float);

template <class T> constexpr i64 values_in() {
  if constexpr (IS_BLOCK<T>) return T::SIZE;
  else return 1;
}

// Elements [column, column + count) of a row. In a block format, column is a multiple of W and count is W.
template <class T> INLINE F load_at(const T* row, uint64_t column, i64 count) {
  if constexpr (IS_BLOCK<T>) return row[column / T::SIZE].load(column % T::SIZE);
  else return load(row + column, count);
}
