#include "server/layout/geometry.h"

#include <ranges>

#include "common/limits.h"
#include "common/status.h"

namespace kvdepot::layout {
namespace {

// An axis as both sides of a copy see it.
struct Step {
  int64_t size;
  int64_t paged;
  int64_t packed;
};

// The bytes that `pages` pages of a tensor hold, or more than any object may.
uint64_t PackedBytes(const Tensor& tensor, uint32_t element_bytes, uint32_t pages) {
  uint64_t page_bytes = element_bytes;  // Cannot overflow: the tensor does not overlap itself.
  for (const Axis& axis : tensor.axes) {
    if (axis.role != AxisRole::kPage) page_bytes *= axis.size;
  }
  return std::min(page_bytes, limits::kObjectBytes + 1) * pages;
}

// Returns a tensor's first strip, and in `outer` the axes along which that strip repeats.
kernels::Strip FirstStrip(const Tensor& tensor, uint32_t element_bytes, uint32_t pages,
                          Granularity granularity, std::vector<Step>& outer) {
  kernels::Strip strip{.paged = static_cast<std::byte*>(tensor.data), .runs = 1};
  // Innermost first. A step that continues the one before on both sides is folded into it.
  std::vector<Step> steps = {{.size = element_bytes, .paged = 1, .packed = 1}};
  int64_t packed = element_bytes;
  for (const Axis& axis : std::views::reverse(tensor.axes)) {
    const bool is_page = axis.role == AxisRole::kPage;
    const Step step{.size = static_cast<int64_t>(is_page ? pages : axis.size),
                    .paged = static_cast<int64_t>(axis.stride),
                    .packed = packed};
    packed *= step.size;
    Step& inner = steps.back();
    if (is_page) {
      strip.paged_strides.page = step.paged;
      strip.packed_strides.page = step.packed;
    } else if (axis.role == AxisRole::kSlot && granularity == Granularity::kSlot) {
      strip.paged_strides.slot = step.paged;
      strip.packed_strides.slot = step.packed;
    } else if (step.paged == inner.size * inner.paged && step.packed == inner.size * inner.packed) {
      inner.size *= step.size;
    } else {
      steps.push_back(step);
    }
  }

  strip.run_bytes = static_cast<uint32_t>(steps[0].size);
  if (steps.size() > 1) {
    strip.runs = static_cast<uint32_t>(steps[1].size);
    strip.paged_strides.run = steps[1].paged;
    strip.packed_strides.run = steps[1].packed;
    outer.assign(steps.begin() + 2, steps.end());
  }
  return strip;
}

absl::Status AppendStrips(const kernels::Strip& first, std::span<const Step> outer,
                          std::vector<kernels::Strip>& strips) {
  int64_t count = 1;
  for (const Step& step : outer) count *= step.size;
  if (std::cmp_greater(count, limits::kStripsPerTensor)) {
    return InvalidArgument(
        "axes: one row breaks into {} unevenly spaced parts, and the limit is {}; "
        "describe the pages as opaque, with channel axes only",
        count, limits::kStripsPerTensor);
  }
  for (int64_t i = 0; i < count; ++i) {
    kernels::Strip strip = first;
    int64_t rest = i;
    for (const Step& step : outer) {
      strip.paged += rest % step.size * step.paged;
      strip.packed_offset += rest % step.size * step.packed;
      rest /= step.size;
    }
    strips.push_back(strip);
  }
  return absl::OkStatus();
}

uint64_t MeanSpanBytes(const Geometry& geometry) {
  uint64_t spans_per_row = 0;
  const std::byte* previous_end = nullptr;
  for (const kernels::Strip& strip : geometry.strips) {
    const bool continues = geometry.rows_per_object == 1 && strip.paged == previous_end;
    spans_per_row += strip.runs - (continues ? 1 : 0);
    previous_end = strip.paged + (strip.runs - 1) * strip.paged_strides.run + strip.run_bytes;
  }
  return geometry.object_bytes() / std::max<uint64_t>(spans_per_row * geometry.rows_per_object, 1);
}

std::optional<Geometry::Lattice> LatticeOf(const Geometry& geometry) {
  const kernels::Strip& first = geometry.strips.front();
  if (geometry.strips.size() == 1 && first.runs == 1) return std::nullopt;
  Geometry::Lattice lattice{first.paged_strides.run, first.packed_strides.run};
  if (first.runs == 1) {
    lattice = {geometry.strips[1].paged - first.paged,
               geometry.strips[1].packed_offset - first.packed_offset};
  }
  const auto steps = [](const kernels::Strip& strip) {
    return std::tie(strip.paged_strides, strip.packed_strides, strip.runs, strip.run_bytes);
  };
  int64_t runs = 0;
  for (const kernels::Strip& strip : geometry.strips) {
    if (steps(strip) != steps(first) || strip.paged - first.paged != runs * lattice.paged_pitch ||
        strip.packed_offset != runs * lattice.packed_pitch) {
      return std::nullopt;
    }
    runs += strip.runs;
  }
  if (std::min(lattice.paged_pitch, lattice.packed_pitch) < first.run_bytes) return std::nullopt;
  lattice.runs_per_layer = static_cast<uint32_t>(runs / geometry.layers());
  return lattice;
}

}  // namespace

absl::StatusOr<Geometry> MakeGeometry(std::span<const LayerShape> layers,
                                      uint32_t blocks_per_object, Granularity granularity) {
  const LayerShape& shape = layers.front();
  const uint32_t pages = blocks_per_object * shape.pages_per_block;
  const uint64_t tensor_bytes = PackedBytes(shape.tensors.front(), shape.element_bytes, pages);

  Geometry geometry;
  geometry.layer_bytes = tensor_bytes * shape.tensors.size();
  if (geometry.layer_bytes * layers.size() > limits::kObjectBytes) {
    return InvalidArgument("one chunk exceeds the limit of 1 GiB an object; lower chunk_tokens");
  }
  geometry.slots_per_page = granularity == Granularity::kSlot ? shape.slots_per_page : 1;
  geometry.rows_per_object = pages * geometry.slots_per_page;
  geometry.slot_count = UINT32_MAX;

  uint64_t offset = 0;
  for (const LayerShape& layer : layers) {
    geometry.slot_count =
        std::min(geometry.slot_count, static_cast<uint32_t>(layer.pages * geometry.slots_per_page));
    for (const Tensor& tensor : layer.tensors) {
      std::vector<Step> outer;
      kernels::Strip first = FirstStrip(tensor, layer.element_bytes, pages, granularity, outer);
      first.packed_offset = static_cast<int64_t>(offset);
      KVD_RETURN_IF_ERROR(AppendStrips(first, outer, geometry.strips));
      offset += tensor_bytes;
    }
    geometry.layer_starts.push_back(geometry.strips.size());
  }
  geometry.span_bytes = MeanSpanBytes(geometry);
  geometry.lattice = LatticeOf(geometry);
  if (shape.is_bfloat16 && kernels::FrameFormat::Fits(geometry.layer_bytes)) {
    geometry.frame.emplace(geometry.layer_bytes);
    geometry.can_encode = kernels::IsWholeGroups(geometry.strips);
  }
  return geometry;
}

}  // namespace kvdepot::layout
