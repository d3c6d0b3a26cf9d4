// Describes a copy between paged memory, addressed by slot, and packed memory, addressed by row.
// Row i of the packed side goes with slot slots[i] of the paged side. Scatter writes the paged
// side and gather reads it. A whole page is the special case of one slot a page.

#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#ifdef __CUDACC__
#define KVD_HOST_DEVICE __host__ __device__
#else
#define KVD_HOST_DEVICE
#endif

namespace kvdepot::kernels {

enum class Direction { kScatter, kGather };

// In bytes.
struct Strides {
  int64_t page = 0;
  int64_t slot = 0;
  int64_t run = 0;
};

// The part of every row that lies in one tensor: evenly spaced runs of contiguous bytes.
struct Strip {
  std::byte* paged = nullptr;  // The first run of slot 0.
  int64_t packed_offset = 0;   // The first run of row 0, from the start of its chunk.
  Strides paged_strides;
  Strides packed_strides;
  uint32_t runs = 0;
  uint32_t run_bytes = 0;
};

// Which rows move. The packed side is a sequence of chunks, each of whole pages.
struct Rows {
  const int64_t* slots = nullptr;  // In the memory of whoever copies: the GPU's, for a kernel.
  uint32_t count = 0;
  uint32_t slot_count = 0;  // A row whose slot is negative, or not below this, is skipped.
  uint32_t slots_per_page = 1;
  uint32_t rows_per_chunk = 1;
  int64_t chunk_stride = 0;

  KVD_HOST_DEVICE bool Skips(int64_t slot) const { return slot < 0 || slot >= slot_count; }

  KVD_HOST_DEVICE std::byte* PagedAddress(const Strip& strip, uint32_t slot) const {
    return strip.paged + Offset(strip.paged_strides, slot);
  }
  KVD_HOST_DEVICE int64_t PackedOffset(const Strip& strip, uint32_t row) const {
    return row / rows_per_chunk * chunk_stride + strip.packed_offset +
           Offset(strip.packed_strides, row % rows_per_chunk);
  }
  KVD_HOST_DEVICE int64_t Offset(const Strides& strides, uint32_t slot) const {
    return slot / slots_per_page * strides.page + slot % slots_per_page * strides.slot;
  }
};

struct PagedCopy {
  std::span<const Strip> strips;  // In host memory.
  Rows rows;
  std::byte* packed = nullptr;  // Chunk 0.
};

// Calls visit(paged_address, packed_offset, bytes) for every run. Reads the slots on the host.
template <typename Visitor>
void ForEachRun(std::span<const Strip> strips, const Rows& rows, Visitor visit) {
  for (const Strip& strip : strips) {
    for (uint32_t run = 0; run < strip.runs; ++run) {
      for (uint32_t row = 0; row < rows.count; ++row) {
        if (rows.Skips(rows.slots[row])) continue;
        visit(rows.PagedAddress(strip, static_cast<uint32_t>(rows.slots[row])) +
                  run * strip.paged_strides.run,
              rows.PackedOffset(strip, row) + run * strip.packed_strides.run, strip.run_bytes);
      }
    }
  }
}

}  // namespace kvdepot::kernels
