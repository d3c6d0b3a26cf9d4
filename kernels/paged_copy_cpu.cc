#include "kernels/paged_copy_cpu.h"

#include <cstring>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace kvdepot::kernels {

void RunPagedCopy(Direction direction, const PagedCopy& copy) {
  StreamingWriter writer;
  ForEachRun(copy.strips, copy.rows, [&](std::byte* paged, int64_t offset, size_t bytes) {
    if (direction == Direction::kScatter) {
      writer.Copy(paged, copy.packed + offset, bytes);
    } else {
      writer.Copy(copy.packed + offset, paged, bytes);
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
