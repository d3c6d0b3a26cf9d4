#include "kernels/paged_copy_cpu.h"

#include <cstring>

#include "kernels/elements_cpu.h"

#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace kvdepot::kernels {

namespace {

void Convert(Direction direction, const Quantisation& formats, const Run& run, std::byte* packed) {
  for (size_t i = 0; i < run.bytes; ++i, packed += BytesOf(formats.packed)) {
    if (direction == Direction::kScatter) {
      WriteElement(formats.paged, ReadElement(formats.packed, packed) / *run.scale, run.paged + i);
    } else {
      WriteElement(formats.packed, ReadElement(formats.paged, run.paged + i) * *run.scale, packed);
    }
  }
}

}  // namespace

void RunPagedCopy(Direction direction, const PagedCopy& copy) {
  StreamingWriter writer;
  ForEachRun(copy.strips, copy.rows, [&](const Run& run) {
    std::byte* const packed = copy.packed + run.packed_offset;
    if (copy.quantisation) {
      Convert(direction, *copy.quantisation, run, packed);
    } else if (direction == Direction::kScatter) {
      writer.Copy(run.paged, packed, run.bytes);
    } else {
      writer.Copy(packed, run.paged, run.bytes);
    }
  });
}

StreamingWriter::~StreamingWriter() {
#ifdef __SSE2__
  if (needs_fence_) _mm_sfence();
#endif
}

void StreamingWriter::Copy(std::byte* to, const std::byte* from, size_t bytes) {
#ifdef __SSE2__
  constexpr size_t kLine = 64;  // Only whole cache lines gain from streaming.
  if (bytes >= 4 * kLine) {
    size_t done = -reinterpret_cast<uintptr_t>(to) % kLine;
    std::memcpy(to, from, done);
    for (; done + kLine <= bytes; done += kLine) {
      const auto* source = reinterpret_cast<const __m128i*>(from + done);
      auto* target = reinterpret_cast<__m128i*>(to + done);
#pragma GCC unroll 4
      for (int i = 0; i < 4; ++i) _mm_stream_si128(target + i, _mm_loadu_si128(source + i));
    }
    std::memcpy(to + done, from + done, bytes - done);
    needs_fence_ = true;
    return;
  }
#endif
  std::memcpy(to, from, bytes);
}

}  // namespace kvdepot::kernels
