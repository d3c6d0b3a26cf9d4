// The frames of the lossless codec, against docs/formats.md.

#include "kernels/coded_copy.h"
#include "tests/kernels/kernel_test.h"
#include "tests/support/plausible_kv.h"

namespace kvdepot::test {
namespace {

// Empty if the layer does not compress.
Bytes FrameOf(Bytes layer) {
  const auto bytes = static_cast<uint32_t>(layer.size());
  const kernels::FrameFormat format(bytes);
  Bytes frame(format.bytes(), std::byte{0xA5});
  const kernels::Strip strip{.paged = layer.data(), .runs = 1, .run_bytes = bytes};
  const int64_t slot = 0;
  uint8_t overflowed = 0;
  kernels::RunCodedCopy(kernels::Direction::kGather,
                        {.strips = {&strip, 1},
                         .layers = 1,
                         .rows = {.slots = &slot, .count = 1, .slot_count = 1},
                         .packed = frame.data(),
                         .format = format,
                         .overflowed = &overflowed});
  return overflowed == 0 ? frame : Bytes();
}

// Written from the document alone.
Bytes DecodeAsDocumented(const Bytes& frame, size_t n) {
  const size_t table = (n + n / 2 + n / 64 + 15) / 16 * 16;
  const size_t slots = (n / 256 + 8) / 4 * 4 - 1;
  EXPECT_EQ(frame.size(), table + 4 * slots + 4);
  const auto at = [&](size_t offset) { return std::to_integer<uint32_t>(frame.at(offset)); };
  const auto word = [&](size_t slot) {
    const size_t start = table + 4 * slot;
    return at(start) | at(start + 1) << 8 | at(start + 2) << 16 | at(start + 3) << 24;
  };
  EXPECT_EQ(word(slots), 0);
  Bytes layer;
  for (uint32_t i = 0; i < n; ++i) {
    const uint32_t code = i % 2 == 0 ? at(n + i / 2) % 16 : at(n + i / 2) / 16;
    uint32_t exponent = code < 15 ? at(n + n / 2 + i / 64) - code : 0;
    for (size_t probe = 0; code == 15 && probe < 64; ++probe) {
      const uint32_t entry = word((static_cast<uint32_t>(i * 2654435761U) / 256 + probe) % slots);
      if (entry / 256 == i) exponent = entry % 256;
      if (entry / 256 == i || entry == 0) break;
    }
    layer.push_back(static_cast<std::byte>(at(i) % 128 + exponent % 2 * 128));
    layer.push_back(static_cast<std::byte>(at(i) / 128 * 128 + exponent / 2));
  }
  return layer;
}

TEST(KernelsFrames, AreWhatTheDocumentSays) {
  for (const size_t bytes : {1024, 1152, 12288, 65536, 73728}) {
    const Bytes layer = PlausibleKv(bytes, bytes);
    EXPECT_TRUE(DecodeAsDocumented(FrameOf(layer), bytes / 2) == layer) << bytes;
  }
}

TEST(KernelsFrames, ALayerHasOneUntilItsTableIsFull) {
  std::vector<uint16_t> values(512, 0x3F80);  // Room for seven escapes.
  for (size_t escapes = 1; escapes <= 8; ++escapes) {
    values[escapes * 61] = 0x0080 + escapes;
    const auto bytes = std::as_bytes(std::span(values));
    const Bytes layer(bytes.begin(), bytes.end());
    const Bytes frame = FrameOf(layer);
    ASSERT_EQ(frame.empty(), escapes == 8);
    EXPECT_TRUE(frame.empty() || DecodeAsDocumented(frame, 512) == layer);
  }
}

}  // namespace
}  // namespace kvdepot::test
