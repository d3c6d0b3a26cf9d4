#include "server/layout/layer_shape.h"

#include <algorithm>
#include <ranges>

#include "common/limits.h"
#include "common/status.h"
#include "common/tensor_extent.h"

namespace kvdepot::layout {
namespace {

std::optional<uint64_t> SizeOf(const Tensor& tensor, AxisRole role) {
  const auto axis = std::ranges::find(tensor.axes, role, &Axis::role);
  return axis == tensor.axes.end() ? std::nullopt : std::optional(axis->size);
}

absl::Status CheckRoles(const Tensor& tensor) {
  if (tensor.axes.size() > limits::kAxes) {
    return InvalidArgument("axes: {} given; the limit is {}", tensor.axes.size(), limits::kAxes);
  }
  for (size_t i = 0; i < tensor.axes.size(); ++i) {
    const Axis& axis = tensor.axes[i];
    if (axis.role < AxisRole::kKeyValue || axis.role > AxisRole::kChannel) {
      return InvalidArgument("axes[{}].role is not set to a known role", i);
    }
    if (axis.role != AxisRole::kChannel &&
        std::ranges::count(tensor.axes, axis.role, &Axis::role) > 1) {
      return InvalidArgument("axes[{}].role is used twice; only the channel role may repeat", i);
    }
    if (axis.role == AxisRole::kKeyValue && axis.size != 2) {
      return InvalidArgument("axes[{}].size is {}, but a key-value axis has size 2", i, axis.size);
    }
  }
  if (!SizeOf(tensor, AxisRole::kPage) && !SizeOf(tensor, AxisRole::kSlot)) {
    return InvalidArgument("axes: none has the page or the slot role; label at least one");
  }
  return absl::OkStatus();
}

absl::Status CheckFields(const Layer& layer) {
  if (layer.dtype.name.empty()) return InvalidArgument("dtype.name is empty; name the type");
  if (layer.dtype.bytes != 1 && layer.dtype.bytes != 2 && layer.dtype.bytes != 4) {
    return InvalidArgument("dtype.bytes is {}; it must be 1, 2 or 4", layer.dtype.bytes);
  }
  if (layer.window_tokens == 0U) {
    return InvalidArgument("window_tokens is 0; leave it unset for full attention");
  }
  if (layer.pages_per_block == 0 || layer.tokens_per_slot == 0) {
    return InvalidArgument("pages_per_block and tokens_per_slot must be at least 1");
  }
  if (layer.tensors.empty() || layer.tensors.size() > 2) {
    return InvalidArgument("tensors: {} given; give one, or keys and values", layer.tensors.size());
  }
  for (size_t i = 0; i < layer.tensors.size(); ++i) {
    const Tensor& tensor = layer.tensors[i];
    const std::string place = fmt::format("tensors[{}]", i);
    KVD_RETURN_IF_ERROR(Within(place, CheckRoles(tensor)));
    KVD_RETURN_IF_ERROR(Within(place, ExtentOf(tensor, layer.dtype).status()));
    if (layer.tensors.size() == 2 && SizeOf(tensor, AxisRole::kKeyValue)) {
      return InvalidArgument("{}: separate keys and values cannot have a key-value axis", place);
    }
  }
  return absl::OkStatus();
}

// Sets the shape's tokens per block and slots per page.
absl::Status MeasureBlock(const Layer& layer, std::optional<uint32_t> stated, LayerShape& shape) {
  const Tensor& tensor = layer.tensors.front();
  const std::optional<uint64_t> slot_axis = SizeOf(tensor, AxisRole::kSlot);
  const bool paged = SizeOf(tensor, AxisRole::kPage).has_value();
  if (!stated && (!slot_axis || !paged)) {
    return InvalidArgument(
        "a flat or opaque layer has no block size of its own; list it in layout.engine_groups");
  }

  const uint64_t tokens_per_slot_row = uint64_t{layer.pages_per_block} * layer.tokens_per_slot;
  uint64_t slots = slot_axis.value_or(1);
  if (!paged) slots = std::max<uint64_t>(stated.value_or(0) / tokens_per_slot_row, 1);
  if (slots > limits::kChunkTokens / tokens_per_slot_row) {
    return InvalidArgument("a block holds more than the limit of {} tokens", limits::kChunkTokens);
  }
  const auto held = static_cast<uint32_t>(slots * tokens_per_slot_row);
  shape.slots_per_page = static_cast<uint32_t>(slots);
  shape.tokens_per_block = stated.value_or(held);
  if (slot_axis ? held != shape.tokens_per_block : held > shape.tokens_per_block) {
    return InvalidArgument(
        "its engine group has {} tokens a block, but {} pages of {} slots of {} tokens hold {}; "
        "set pages_per_block if a block spans pages, or tokens_per_slot if the cache is compressed",
        shape.tokens_per_block, layer.pages_per_block, slots, layer.tokens_per_slot, held);
  }
  shape.whole_blocks_only = !slot_axis || layer.recurrent;
  return absl::OkStatus();
}

absl::StatusOr<Tensor> Normalise(Tensor tensor, const LayerShape& shape) {
  if (!SizeOf(tensor, AxisRole::kPage)) {
    Axis& slots = *std::ranges::find(tensor.axes, AxisRole::kSlot, &Axis::role);
    const uint64_t pages = slots.size / shape.slots_per_page;
    slots.size = std::min<uint64_t>(slots.size, shape.slots_per_page);
    tensor.axes.push_back({AxisRole::kPage, pages, slots.stride * slots.size});
  }
  std::erase_if(tensor.axes,
                [](const Axis& axis) { return axis.size == 1 && axis.role != AxisRole::kPage; });
  std::ranges::stable_sort(tensor.axes, std::greater(), &Axis::stride);

  uint64_t inner_extent = shape.element_bytes;
  for (const Axis& axis : std::views::reverse(tensor.axes)) {
    if (axis.size <= 1) continue;
    if (axis.stride < inner_extent) {
      return InvalidArgument(
          "axes: a stride of {} bytes steps into the {} bytes that the axes inside it cover; "
          "strides are in bytes, and a tensor may not overlap itself",
          axis.stride, inner_extent);
    }
    inner_extent += (axis.size - 1) * axis.stride;
  }
  return tensor;
}

std::string OrderOf(const Tensor& tensor) {
  std::string order;
  for (const Axis& axis : tensor.axes) {
    order += fmt::format("{}:{} ", static_cast<int>(axis.role),
                         axis.role == AxisRole::kPage ? 0 : axis.size);
  }
  return order;
}

}  // namespace

absl::StatusOr<LayerShape> ShapeOf(const Layer& layer, std::optional<uint32_t> tokens_per_block) {
  KVD_RETURN_IF_ERROR(CheckFields(layer));
  LayerShape shape{.element_bytes = layer.dtype.bytes,
                   .is_bfloat16 = layer.dtype.name == "bfloat16" && layer.dtype.bytes == 2,
                   .pages_per_block = layer.pages_per_block};
  KVD_RETURN_IF_ERROR(MeasureBlock(layer, tokens_per_block, shape));

  for (const Tensor& tensor : layer.tensors) {
    absl::StatusOr<Tensor> normal = Normalise(tensor, shape);
    if (!normal.ok())
      return Within(fmt::format("tensors[{}]", shape.tensors.size()), normal.status());
    shape.tensors.push_back(*std::move(normal));
  }
  const Tensor& keys = shape.tensors.front();
  const Tensor& values = shape.tensors.back();
  shape.pages = SizeOf(keys, AxisRole::kPage).value_or(0);
  if (OrderOf(keys) != OrderOf(values) || SizeOf(values, AxisRole::kPage) != shape.pages) {
    return InvalidArgument("tensors: keys and values differ in shape; describe them as two layers");
  }
  if (shape.pages < shape.pages_per_block || shape.pages > INT32_MAX / shape.slots_per_page) {
    return InvalidArgument(
        "tensors: {} pages of {} slots; there must be from one block to 2^31 slots", shape.pages,
        shape.slots_per_page);
  }

  if (shape.tensors.size() == 2 || SizeOf(keys, AxisRole::kKeyValue)) {
    shape.kv_count = 2;
    shape.heads = static_cast<uint32_t>(SizeOf(keys, AxisRole::kHead).value_or(1));
  }
  shape.signature = fmt::format("{} {} {} {} {} {}{}", shape.element_bytes, shape.tensors.size(),
                                shape.pages_per_block, shape.tokens_per_block,
                                shape.whole_blocks_only, OrderOf(keys), layer.dtype.name);
  return shape;
}

}  // namespace kvdepot::layout
