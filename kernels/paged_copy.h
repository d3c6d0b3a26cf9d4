// Describes a copy between paged memory, addressed by slot, and packed memory, addressed by row.
// Row i of the packed side goes with slot slots[i] of the paged side. Scatter writes the paged
// side and gather reads it. A whole page is the special case of one slot a page.
//
// The daemon's staging and the library's scatter and gather are all lowered to this.

#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "kernels/divisor.h"
#include "kvdepot/element.h"

namespace kvdepot::kernels {

enum class Direction { kScatter, kGather };

// In bytes.
struct Strides {
  int64_t page = 0;
  int64_t slot = 0;
  int64_t run = 0;

  bool operator==(const Strides&) const = default;
};

// The part of every row that lies in one tensor: evenly spaced runs of contiguous bytes.
struct Strip {
  std::byte* paged = nullptr;  // The first run of slot 0.
  int64_t packed_offset = 0;   // The first run of row 0, from the start of its chunk.
  Strides paged_strides;
  Strides packed_strides;
  uint32_t runs = 0;
  uint32_t run_bytes = 0;  // On the paged side.

  // With a Quantisation, run i has the scale scales[i * scale_stride].
  const float* scales = nullptr;
  uint32_t scale_stride = 0;
};

// Which rows move. The packed side is a sequence of chunks, each of whole pages. All the counts
// are below 2^31.
struct Rows {
  const int64_t* slots = nullptr;  // In the memory of whoever copies: the GPU's, for a kernel.
  uint32_t count = 0;
  uint32_t slot_count = 0;  // A row whose slot is negative, or not below this, is skipped.
  Divisor slots_per_page;
  Divisor rows_per_chunk;
  int64_t chunk_stride = 0;
  // If set, chunk i starts at chunk_offsets[i] instead, a multiple of 16. It lies where the slots
  // do. Not with a Quantisation.
  const int64_t* chunk_offsets = nullptr;

  KVD_HOST_DEVICE bool Skips(int64_t slot) const {
    return static_cast<uint64_t>(slot) >= slot_count;
  }

  KVD_HOST_DEVICE std::byte* PagedAddress(const Strip& strip, int64_t slot, uint32_t run) const {
    return strip.paged + Offset(strip.paged_strides, static_cast<uint32_t>(slot), run);
  }
  KVD_HOST_DEVICE int64_t ChunkOffset(uint32_t chunk) const {
    return chunk_offsets != nullptr ? chunk_offsets[chunk] : chunk * chunk_stride;
  }
  KVD_HOST_DEVICE int64_t OffsetInChunk(const Strip& strip, uint32_t row, uint32_t run) const {
    return strip.packed_offset + Offset(strip.packed_strides, row % rows_per_chunk, run);
  }
  KVD_HOST_DEVICE int64_t Offset(const Strides& strides, uint32_t slot, uint32_t run) const {
    return slot / slots_per_page * strides.page + slot % slots_per_page * strides.slot +
           run * strides.run;
  }
};

// The paged side holds saturate(x / scale) in FP8 for each x of the packed side.
struct Quantisation {
  Element paged;
  Element packed;
};

struct PagedCopy {
  std::span<const Strip> strips;  // In host memory.
  Rows rows;
  std::byte* packed = nullptr;  // Chunk 0.
  std::optional<Quantisation> quantisation;
};

// One run of one row.
struct Run {
  std::byte* paged;
  int64_t packed_offset;
  size_t bytes;
  const float* scale;
};

// Calls visit(run) for every run. Reads the slots on the host.
template <typename Visitor>
void ForEachRun(std::span<const Strip> strips, const Rows& rows, Visitor visit) {
  for (const Strip& strip : strips) {
    for (uint32_t run = 0; run < strip.runs; ++run) {
      for (uint32_t row = 0; row < rows.count; ++row) {
        if (rows.Skips(rows.slots[row])) continue;
        visit(Run{rows.PagedAddress(strip, rows.slots[row], run),
                  rows.ChunkOffset(row / rows.rows_per_chunk) + rows.OffsetInChunk(strip, row, run),
                  strip.run_bytes, strip.scales + size_t{run} * strip.scale_stride});
      }
    }
  }
}

}  // namespace kvdepot::kernels
