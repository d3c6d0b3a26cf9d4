// Where the bytes of an object lie in the worker's memory.
//
// An object holds its layers one after another. Each is the layer's tensors cut down to the
// chunk's pages, in their own physical order, without padding. So a page that is contiguous in the
// worker is contiguous in the object, and copies by page and by slot make the same object.

#pragma once

#include <absl/status/statusor.h>

#include <optional>
#include <span>
#include <vector>

#include "kernels/coded_copy.h"
#include "server/layout/layer_shape.h"

namespace kvdepot::layout {

// What one row of a copy is.
enum class Granularity { kPage, kSlot };

struct Geometry {
  // In layer order, with packed offsets from the start of the object.
  std::vector<kernels::Strip> strips;
  // Where each layer's strips start, and then their number.
  std::vector<size_t> layer_starts = {0};
  uint64_t layer_bytes = 0;

  uint32_t slot_count = 0;
  uint32_t slots_per_page = 1;
  uint32_t rows_per_object = 0;

  // The mean length of a contiguous copy when no two rows are neighbours.
  uint64_t span_bytes = 0;

  // Set if each row is runs of one length that are evenly spaced on both sides, through all layers.
  struct Lattice {
    int64_t paged_pitch;
    int64_t packed_pitch;
    uint32_t runs_per_layer;
  };
  std::optional<Lattice> lattice;

  // Set if objects may be coded. Any geometry can then load them, but not every one can store them.
  std::optional<kernels::FrameFormat> frame;
  bool can_encode = false;

  size_t layers() const { return layer_starts.size() - 1; }
  uint64_t object_bytes() const { return layers() * layer_bytes; }
  uint64_t StoredLayerBytes(bool coded) const {
    return coded && frame ? frame->bytes() : layer_bytes;
  }

  std::span<const kernels::Strip> StripsOf(size_t first_layer, size_t count) const {
    const size_t first = layer_starts[first_layer];
    return std::span(strips).subspan(first, layer_starts[first_layer + count] - first);
  }

  // The same copy of some layers, but with a coded packed side. Requires a frame.
  kernels::CodedCopy Coded(const kernels::PagedCopy& plain, size_t first_layer, size_t count,
                           uint8_t* overflowed) const {
    return {plain.strips,
            static_cast<uint32_t>(first_layer),
            static_cast<uint32_t>(count),
            plain.rows,
            plain.packed,
            kernels::FrameFormat(layer_bytes),
            overflowed};
  }

  // Rows for `objects` objects that lie `stride` bytes apart.
  kernels::Rows RowsOf(const int64_t* slots, size_t objects, uint64_t stride) const {
    return {.slots = slots,
            .count = static_cast<uint32_t>(objects * rows_per_object),
            .slot_count = slot_count,
            .slots_per_page = kernels::Divisor(slots_per_page),
            .rows_per_chunk = kernels::Divisor(rows_per_object),
            .chunk_stride = static_cast<int64_t>(stride)};
  }
};

// Requires at least one layer, and that all have one signature.
absl::StatusOr<Geometry> MakeGeometry(std::span<const LayerShape> layers,
                                      uint32_t blocks_per_object, Granularity granularity);

}  // namespace kvdepot::layout
