#include "server/layout/heads.h"

#include <algorithm>

#include "common/limits.h"
#include "common/status.h"

namespace kvdepot::layout {
namespace {

Axis HeadAxisOf(const Tensor& tensor) {
  const auto axis = std::ranges::find(tensor.axes, AxisRole::kHead, &Axis::role);
  return axis != tensor.axes.end() ? *axis : Axis{AxisRole::kHead, 1, 0};
}

}  // namespace

absl::StatusOr<std::vector<Layer>> SplitByHead(const Layer& layer) {
  if (!layer.heads) return std::vector{layer};
  if (layer.replica_of) {
    return InvalidArgument(
        "heads and replica_of are both set; ranks with one head share it anyway");
  }
  const auto [first, total] = *layer.heads;
  const uint64_t held = HeadAxisOf(layer.tensors.front()).size;
  if (first + held > total || held > limits::kGroups) {
    return InvalidArgument(
        "heads: it has {} from head {} on, but the total is {}; a rank may have up to {}", held,
        first, total, limits::kGroups);
  }

  std::vector<Layer> parts(held, layer);
  for (uint32_t head = 0; head < held; ++head) {
    parts[head].heads = Heads{first + head, total};
    for (Tensor& tensor : parts[head].tensors) {
      tensor.data = static_cast<std::byte*>(tensor.data) + head * HeadAxisOf(tensor).stride;
      std::erase_if(tensor.axes, [](const Axis& axis) { return axis.role == AxisRole::kHead; });
    }
  }
  return parts;
}

}  // namespace kvdepot::layout
