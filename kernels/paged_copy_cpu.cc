#include "kernels/paged_copy_cpu.h"

#include <algorithm>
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

// Copies one run. `next` is where the next one is read, or null.
void Stream(std::byte* to, std::span<const std::byte> from,
            [[maybe_unused]] const std::byte* next) {
  size_t done = 0;
#ifdef __SSE2__
  constexpr size_t kLine = 64;  // Only whole cache lines gain from streaming.
  constexpr size_t kAhead = 1024;
  if (from.size() >= 4 * kLine) {
    done = -reinterpret_cast<uintptr_t>(to) % kLine;
    std::memcpy(to, from.data(), done);
    const size_t last_stretch = from.size() - std::min(kAhead, from.size());
    for (; done + kLine <= from.size(); done += kLine) {
      if (done < last_stretch) {
        __builtin_prefetch(&from[done + kAhead]);
      } else if (next != nullptr) {
        __builtin_prefetch(next + (done - last_stretch));
      }
      const auto* source = reinterpret_cast<const __m128i*>(&from[done]);
      auto* target = reinterpret_cast<__m128i*>(to + done);
#pragma GCC unroll 4
      for (int i = 0; i < 4; ++i) _mm_stream_si128(target + i, _mm_loadu_si128(source + i));
    }
  }
#endif
  std::ranges::copy(from.subspan(done), to + done);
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
  Stream(to_, from_, nullptr);
#ifdef __SSE2__
  _mm_sfence();
#endif
}

void StreamingWriter::Copy(std::byte* to, const std::byte* from, size_t bytes) {
  Stream(to_, from_, from);
  to_ = to;
  from_ = {from, bytes};
}

}  // namespace kvdepot::kernels
