// Frames of the lossless code. The input is a size, and then bytes that serve both as a layer to
// encode and as a frame to decode. Each buffer has its exact size, so ASan sees a stray byte.

#include <cstring>
#include <numeric>

#include "kernels/coded_copy.h"
#include "tests/fuzz/target.h"
#include "tests/support/plausible_kv.h"

namespace kvdepot::fuzz {
namespace {

using kernels::Direction;
using kernels::FrameFormat;
using Buffer = std::vector<std::byte>;

Buffer Repeated(std::string_view pattern, size_t bytes) {
  Buffer buffer(bytes);
  for (size_t at = 0; at < bytes && !pattern.empty(); at += pattern.size()) {
    std::memcpy(&buffer[at], pattern.data(), std::min(pattern.size(), bytes - at));
  }
  return buffer;
}

// Copies the layer as rows of `row_bytes`. Returns false if it does not compress.
bool CopyCoded(Direction direction, Buffer& layer, Buffer& frame, uint32_t row_bytes) {
  const auto rows = static_cast<uint32_t>(layer.size() / row_bytes);
  std::vector<int64_t> slots(rows);
  std::iota(slots.begin(), slots.end(), 0);
  const kernels::Strip strip{.paged = layer.data(),
                             .paged_strides = {.page = row_bytes},
                             .packed_strides = {.page = row_bytes},
                             .runs = 1,
                             .run_bytes = row_bytes};
  uint8_t overflowed = 0;
  kernels::RunCodedCopy(direction, {.strips = {&strip, 1},
                                    .layers = 1,
                                    .rows = {.slots = slots.data(),
                                             .count = rows,
                                             .slot_count = rows,
                                             .rows_per_chunk = kernels::Divisor(rows)},
                                    .packed = frame.data(),
                                    .format = FrameFormat(layer.size()),
                                    .overflowed = &overflowed});
  return overflowed == 0;
}

Buffer Decoded(Buffer frame, size_t layer_bytes, uint32_t row_bytes) {
  Buffer layer(layer_bytes, std::byte{0xA5});
  CopyCoded(Direction::kScatter, layer, frame, row_bytes);
  return layer;
}

// The values that docs/formats.md sends to the table.
size_t CountEscapes(const Buffer& layer) {
  size_t escapes = 0;
  std::array<uint16_t, FrameFormat::kGroupElements> exponents{};
  for (size_t at = 0; at < layer.size(); at += sizeof exponents) {
    std::memcpy(exponents.data(), &layer[at], sizeof exponents);
    for (uint16_t& value : exponents) value = value / 128 % 256;
    const int base = std::ranges::max(exponents);
    escapes += std::ranges::count_if(exponents, [&](int each) { return each && base - each > 14; });
  }
  return escapes;
}

bool RunCodec(std::string_view input) {
  const uint32_t layer_bytes = 1024 + TakeByte(input) % 64 * FrameFormat::kGroupBytes;
  const size_t frame_bytes = FrameFormat(layer_bytes).bytes();

  // However a load is cut, any frame gives one layer, with the frame's signs and mantissas.
  const Buffer hostile = Repeated(input, frame_bytes);
  const Buffer garbage = Decoded(hostile, layer_bytes, layer_bytes);
  KVD_REQUIRE(garbage == Decoded(hostile, layer_bytes, 8));
  for (size_t i = 0; i < layer_bytes / 2; ++i) {
    KVD_REQUIRE(((garbage[2 * i] & std::byte{0x7F}) | (garbage[2 * i + 1] & std::byte{0x80})) ==
                hostile[i]);
  }

  // The table has 64 slots or fewer at these sizes, so a search reaches all of them.
  Buffer layer = Repeated(input, layer_bytes);
  Buffer frame = hostile;
  const bool fits = CopyCoded(Direction::kGather, layer, frame, FrameFormat::kGroupBytes);
  KVD_REQUIRE(fits == (CountEscapes(layer) < (layer_bytes / 512 + 8) / 4 * 4));
  if (!fits) return false;
  KVD_REQUIRE(Decoded(frame, layer_bytes, layer_bytes) == layer);
  // Nothing that was in the pool before may stay in a frame.
  Buffer clean(frame_bytes);
  KVD_REQUIRE(CopyCoded(Direction::kGather, layer, clean, layer_bytes) && clean == frame);
  return true;
}

std::vector<std::string> CodecSeeds() {
  std::vector<std::string> seeds;
  for (const char size : {0, 1, 17, 63}) {
    const Buffer values = test::PlausibleKv(1024, size);
    seeds.push_back(size +
                    std::string(reinterpret_cast<const char*>(values.data()), values.size()));
  }
  return seeds;
}

}  // namespace

Target CodecTarget() { return {"codec", RunCodec, CodecSeeds}; }

}  // namespace kvdepot::fuzz
