// A paged copy whose packed side is coded: a gather encodes, and a scatter decodes.

#pragma once

#include <algorithm>

#include "kernels/frame_format.h"
#include "kernels/paged_copy.h"

namespace kvdepot::kernels {

struct CodedCopy {
  // Their packed offsets are those of the plain chunk. They cover `layers` layers from
  // `first_layer`.
  std::span<const Strip> strips;
  uint32_t first_layer = 0;
  uint32_t layers = 0;

  Rows rows;                    // A gather may skip none.
  std::byte* packed = nullptr;  // Where layer 0 of chunk 0 is, or would be.
  FrameFormat format;

  // A gather sets the byte of each chunk that does not compress to 1, and its frames are of no use.
  uint8_t* overflowed = nullptr;
};

// Whether every run is whole groups, and can be moved 16 bytes at a time. A gather requires it.
inline bool IsWholeGroups(std::span<const Strip> strips) {
  return std::ranges::all_of(strips, [](const Strip& strip) {
    const auto bits = [](const Strides& each) { return each.page | each.slot | each.run; };
    return (reinterpret_cast<intptr_t>(strip.paged) | bits(strip.paged_strides)) % 16 == 0 &&
           (strip.packed_offset | bits(strip.packed_strides) | strip.run_bytes) %
                   FrameFormat::kGroupBytes ==
               0;
  });
}

// The CPU twin of LaunchCodedCopy. Each decodes what the other encodes, though the order in a
// frame's table may differ. Runs on the calling thread.
void RunCodedCopy(Direction direction, const CodedCopy& copy);

}  // namespace kvdepot::kernels
