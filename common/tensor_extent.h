#pragma once

#include "common/status.h"
#include "kvdepot/layout.h"

namespace kvdepot {

// The bytes from a tensor's first element to the end of its last.
inline absl::StatusOr<uint64_t> ExtentOf(const Tensor& tensor, const DataType& dtype) {
  constexpr uint64_t kLargest = uint64_t{1} << 56;  // Leaves room for signed arithmetic.
  uint64_t extent = dtype.bytes;
  for (size_t i = 0; i < tensor.axes.size(); ++i) {
    const Axis& axis = tensor.axes[i];
    if (axis.size == 0) return InvalidArgument("axes[{}].size is 0; it must be at least 1", i);
    uint64_t reach = 0;
    if (__builtin_mul_overflow(axis.size - 1, axis.stride, &reach) || axis.stride > kLargest ||
        reach > kLargest - extent) {
      return InvalidArgument("axes[{}].stride: {} steps of {} bytes overflow the address space", i,
                             axis.size, axis.stride);
    }
    extent += reach;
  }
  return extent;
}

}  // namespace kvdepot
