#include <array>
#include <cstring>

#include "kernels/coded_copy.h"

namespace kvdepot::kernels {
namespace {

using Place = FrameFormat::Place;
using Group = std::array<uint16_t, FrameFormat::kGroupElements>;

// Returns false if the table has overflowed.
bool EncodeGroup(const FrameFormat& format, const std::byte* paged, Place place) {
  Group values;
  std::memcpy(values.data(), paged, sizeof values);
  auto* const frame = reinterpret_cast<uint8_t*>(place.frame);
  uint32_t base = 0;
  for (const uint16_t value : values) base = std::max(base, FrameFormat::ExponentOf(value));
  frame[format.bases() + place.element / values.size()] = base;

  const auto take = [](uint32_t* slot, uint32_t entry) {
    if (*slot == 0) *slot = entry;
    return *slot == entry;
  };
  uint32_t pair = 0;
  for (const uint16_t value : values) {
    const uint32_t exponent = FrameFormat::ExponentOf(value);
    const uint32_t code = FrameFormat::CodeOf(exponent, base);
    if (code == FrameFormat::kEscape && exponent != 0 && !format.AddEscape(place, exponent, take)) {
      return false;
    }
    pair = pair >> 4 | code << 4;
    frame[place.element] = FrameFormat::RestOf(value);
    frame[format.codes() + place.element++ / 2] = pair;
  }
  return true;
}

void EncodeChunk(const CodedCopy& copy, const Rows& rows, std::byte* object, uint8_t& overflowed) {
  const FrameFormat& format = copy.format;
  for (size_t layer = copy.first_layer; layer < copy.first_layer + copy.layers; ++layer) {
    std::byte* const frame = object + layer * format.bytes();
    std::fill(frame + format.end_of_bases(), frame + format.bytes(), std::byte{0});
  }
  ForEachRun(copy.strips, rows, [&](const Run& run) {
    for (size_t at = 0; at < run.bytes && overflowed == 0; at += FrameFormat::kGroupBytes) {
      const Place place = format.PlaceOf(object, run.packed_offset + at);
      if (!EncodeGroup(format, run.paged + at, place)) overflowed = 1;
    }
  });
}

void DecodeChunk(const CodedCopy& copy, const Rows& rows, std::byte* object) {
  const FrameFormat format = copy.format;
  ForEachRun(copy.strips, rows, [&](const Run& run) {
    Place place = format.PlaceOf(object, run.packed_offset);
    for (size_t at = 0; at < run.bytes; at += 2, ++place.element) {
      const auto value = static_cast<uint16_t>(format.Decode(place));
      std::memcpy(run.paged + at, &value, sizeof value);
    }
  });
}

}  // namespace

void RunCodedCopy(Direction direction, const CodedCopy& copy) {
  const uint32_t chunks = copy.rows.count / copy.rows.rows_per_chunk;
  for (uint32_t chunk = 0; chunk < chunks; ++chunk) {
    Rows rows = copy.rows;
    rows.count /= chunks;
    rows.slots += size_t{chunk} * rows.count;
    rows.chunk_offsets = nullptr;
    std::byte* const object = copy.packed + copy.rows.ChunkOffset(chunk);
    if (direction == Direction::kScatter) {
      DecodeChunk(copy, rows, object);
    } else {
      EncodeChunk(copy, rows, object, copy.overflowed[chunk]);
    }
  }
}

}  // namespace kvdepot::kernels
