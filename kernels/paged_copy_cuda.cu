#include <algorithm>
#include <array>
#include <climits>

#include "kernels/paged_codecs.cuh"
#include "kernels/paged_copy_cuda.h"

namespace kvdepot::kernels {
namespace {

// A strip's words are numbered row after row, and dealt out to threads in that order, so no thread
// idles however short the rows are. The strips travel as kernel parameters.
template <uint32_t kThreadsInBlock, uint32_t kWordsInThread, size_t kStripsInLaunch>
struct Tiling {
  static constexpr uint32_t kThreads = kThreadsInBlock;
  static constexpr uint32_t kWords = kWordsInThread;
  static constexpr size_t kStrips = kStripsInLaunch;
};
// A small copy lasts as long as its launch and one thread: few parameters, and one word each.
using Quick = Tiling<128, 1, 2>;
// A large one needs many loads in flight. 32 strips nearly fill the 4 KiB of parameters.
using Bulk = Tiling<128, 4, 32>;
constexpr uint64_t kLargestQuickWords = 1 << 16;

struct CountedStrip {
  Strip strip;
  Divisor words_per_row;
  Divisor words_per_run;
};

template <typename Tiles>
struct Parameters {
  Rows rows;
  std::byte* packed;
  uint32_t first_row;  // This launch's rows end at rows.count.
  CountedStrip strips[Tiles::kStrips];
};

template <Direction kDirection, typename Codec, typename Tiles>
__global__ void __launch_bounds__(Tiles::kThreads)
    PagedCopyKernel(const __grid_constant__ Parameters<Tiles> p) {
  constexpr bool kScatter = kDirection == Direction::kScatter;
  using Source = std::conditional_t<kScatter, typename Codec::Packed, typename Codec::Paged>;
  const auto& [strip, words_per_row, words_per_run] = p.strips[blockIdx.y];

  // Each step is taken for all of the thread's words before the next, so their loads overlap.
  struct {
    int64_t slot = -1;
    uint32_t run;
    uint32_t column;
    std::byte* packed;
    float scale = 1;
    Source source;
  } words[Tiles::kWords];
  const auto paged = [&](const auto& word) {
    return p.rows.PagedAddress(strip, word.slot, word.run) +
           word.column * sizeof(typename Codec::Paged);
  };

  uint32_t number = blockIdx.x * Tiles::kThreads * Tiles::kWords + threadIdx.x;
#pragma unroll
  for (uint32_t i = 0; i < Tiles::kWords; ++i) {
    auto& word = words[i];
    const uint32_t row = p.first_row + number / words_per_row;
    word.run = number % words_per_row / words_per_run;
    word.column = number % words_per_row % words_per_run;
    word.packed = p.packed + p.rows.PackedOffset(strip, row, word.run) +
                  word.column * sizeof(typename Codec::Packed);
    if (row < p.rows.count) {
      word.slot = p.rows.slots[row];
      if constexpr (kScatter) word.source = Source::Load(word.packed);
      if constexpr (Codec::kScaled) word.scale = strip.scales[word.run * strip.scale_stride];
    }
    number += Tiles::kThreads;
  }
  if constexpr (!kScatter) {
#pragma unroll
    for (uint32_t i = 0; i < Tiles::kWords; ++i) {
      auto& word = words[i];
      if (!p.rows.Skips(word.slot)) word.source = Source::Load(paged(word));
    }
  }
#pragma unroll
  for (uint32_t i = 0; i < Tiles::kWords; ++i) {
    const auto& word = words[i];
    if (p.rows.Skips(word.slot)) continue;
    if constexpr (kScatter) {
      Codec::Encode(word.source, word.scale).Store(paged(word));
    } else {
      Codec::Decode(word.source, word.scale).Store(word.packed);
    }
  }
}

template <typename Codec, typename Tiles>
cudaError_t LaunchTiles(Direction direction, const PagedCopy& copy, uint64_t row_words,
                        cudaStream_t stream) {
  Parameters<Tiles> parameters{.rows = copy.rows, .packed = copy.packed};
  std::ranges::transform(copy.strips, parameters.strips, [](const Strip& strip) {
    const uint32_t words = strip.run_bytes / sizeof(typename Codec::Paged);
    return CountedStrip{strip, Divisor(words * strip.runs), Divisor(words)};
  });
  const auto kernel = direction == Direction::kScatter
                          ? PagedCopyKernel<Direction::kScatter, Codec, Tiles>
                          : PagedCopyKernel<Direction::kGather, Codec, Tiles>;

  // A launch numbers fewer than 2^31 words.
  constexpr uint32_t kBlockWords = Tiles::kThreads * Tiles::kWords;
  const uint64_t most_rows = (INT_MAX - kBlockWords) / row_words;
  if (most_rows == 0) return cudaErrorInvalidValue;
  for (uint64_t first = 0; first < copy.rows.count; first += most_rows) {
    const uint64_t rows = std::min(most_rows, copy.rows.count - first);
    parameters.first_row = first;
    parameters.rows.count = first + rows;
    const dim3 grid((rows * row_words + kBlockWords - 1) / kBlockWords, copy.strips.size());
    void* arguments[] = {&parameters};
    if (const cudaError_t error =
            cudaLaunchKernel(kernel, grid, Tiles::kThreads, arguments, 0, stream)) {
      return error;
    }
  }
  return cudaSuccess;
}

template <typename Codec>
cudaError_t Launch(Direction direction, const PagedCopy& copy, cudaStream_t stream) {
  uint64_t row_words = 0;
  for (const Strip& strip : copy.strips) {
    row_words =
        std::max(row_words, uint64_t{strip.runs} * strip.run_bytes / sizeof(typename Codec::Paged));
  }
  return copy.strips.size() <= Quick::kStrips && row_words * copy.rows.count <= kLargestQuickWords
             ? LaunchTiles<Codec, Quick>(direction, copy, row_words, stream)
             : LaunchTiles<Codec, Bulk>(direction, copy, row_words, stream);
}

// The most bytes of the paged side that every address allows one access to take. Each of them
// stands for `widening` bytes of the packed side, where an access takes 16 at the most.
uint64_t WidestWord(const PagedCopy& copy, uint64_t widening) {
  const auto bits_of = [](const Strides& strides) {
    return strides.page | strides.slot | strides.run;
  };
  uint64_t paged = 0;
  uint64_t packed = 16 | copy.rows.chunk_stride;
  for (const Strip& strip : copy.strips) {
    paged |=
        reinterpret_cast<uintptr_t>(strip.paged) | strip.run_bytes | bits_of(strip.paged_strides);
    packed |= reinterpret_cast<uintptr_t>(copy.packed + strip.packed_offset) |
              bits_of(strip.packed_strides);
  }
  const uint64_t bits = paged | packed / widening;
  return bits & -bits;
}

cudaError_t LaunchRaw(Direction direction, const PagedCopy& copy, cudaStream_t stream) {
  constexpr std::array kByWidth = {Launch<RawCodec<1>>, Launch<RawCodec<2>>, Launch<RawCodec<4>>,
                                   Launch<RawCodec<8>>, Launch<RawCodec<16>>};
  return kByWidth[std::countr_zero(WidestWord(copy, 1))](direction, copy, stream);
}

template <__nv_fp8_interpretation_t kFormat>
cudaError_t LaunchFloat8(Direction direction, const PagedCopy& copy, cudaStream_t stream) {
  return WithWideType(copy.quantisation->packed, [&]<typename Wide>(Wide) {
    constexpr size_t kCount = 16 / sizeof(Wide);
    return WidestWord(copy, sizeof(Wide)) == kCount
               ? Launch<Float8Codec<Wide, kFormat, kCount>>(direction, copy, stream)
               : Launch<Float8Codec<Wide, kFormat, 1>>(direction, copy, stream);
  });
}

}  // namespace

cudaError_t LaunchPagedCopy(Direction direction, const PagedCopy& copy, cudaStream_t stream) {
  auto launch = LaunchRaw;
  if (copy.quantisation) {
    launch = copy.quantisation->paged == Element::kFloat8E4M3 ? LaunchFloat8<__NV_E4M3>
                                                              : LaunchFloat8<__NV_E5M2>;
  }
  PagedCopy some = copy;
  for (size_t first = 0; first < copy.strips.size(); first += Bulk::kStrips) {
    some.strips = copy.strips.subspan(first, std::min(Bulk::kStrips, copy.strips.size() - first));
    if (const cudaError_t error = launch(direction, some, stream)) return error;
  }
  return cudaSuccess;
}

}  // namespace kvdepot::kernels
