// Checks of the library's arguments. Each error names the argument.

#pragma once

#include <fmt/ranges.h>

#include <algorithm>

#include "common/status.h"
#include "kvdepot/kernels.h"

namespace kvdepot::kernels {

inline const char* NameOf(Element element) {
  constexpr std::array kNames = {"float32", "float16", "bfloat16", "float8_e4m3", "float8_e5m2"};
  const auto index = static_cast<size_t>(element);
  return index < kNames.size() ? kNames.at(index) : "an unknown element";
}

template <size_t kRank>
bool IsEmpty(const View<kRank>& view) {
  return std::ranges::count(view.sizes, 0) > 0;
}

// Checks that the view has this element and these sizes, and can be addressed.
template <size_t kRank>
absl::Status CheckView(const char* name, const View<kRank>& view, Element element,
                       const std::array<int64_t, kRank>& sizes) {
  constexpr int64_t kLargestExtent = int64_t{1} << 56;
  if (view.element != element || element < Element::kFloat32 || element > Element::kFloat8E5M2) {
    return InvalidArgument("{} is {}, but must be {}", name, NameOf(view.element), NameOf(element));
  }
  if (view.sizes != sizes) {
    return InvalidArgument("{} has the sizes {}, but must have {}", name, view.sizes, sizes);
  }
  for (size_t axis = 0; axis < kRank; ++axis) {
    const int64_t size = sizes[axis];
    if (size < 0 || size > INT32_MAX || view.strides[axis] < 0 ||
        view.strides[axis] > kLargestExtent / std::max<int64_t>(size, 1)) {
      return InvalidArgument("{} has the sizes {} and strides {}; none may be negative or overflow",
                             name, sizes, view.strides);
    }
  }
  if (!IsEmpty(view) &&
      (view.data == nullptr || reinterpret_cast<uintptr_t>(view.data) % BytesOf(element) != 0)) {
    return InvalidArgument("{} is null, or not aligned to its elements", name);
  }
  return absl::OkStatus();
}

// A broadcast view can be read, but threads would race to write it.
template <size_t kRank>
absl::Status CheckWritable(const char* name, const View<kRank>& view) {
  for (size_t axis = 0; axis < kRank && !IsEmpty(view); ++axis) {
    if (view.sizes[axis] > 1 && view.strides[axis] == 0) {
      return InvalidArgument("{} is written, so the stride of its axis {} must not be 0", name,
                             axis);
    }
  }
  return absl::OkStatus();
}

// An axis of size 1 may have any stride, which must not spoil the alignment.
template <size_t kRank>
int64_t ByteStride(const View<kRank>& view, size_t axis) {
  return view.sizes[axis] == 1 ? 0 : view.strides[axis] * BytesOf(view.element);
}

}  // namespace kvdepot::kernels
