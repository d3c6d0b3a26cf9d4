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
// A large one needs many loads in flight. 32 strips take about 4 KiB of parameters.
using Bulk = Tiling<128, 3, 32>;
constexpr uint64_t kLargestQuickWords = 1 << 16;
// A copy of one strip has no strip to choose. Two words each then suit every size.
using Single = Tiling<128, 2, 1>;

struct CountedStrip {
  Strip strip;
  Divisor words_per_row;
  Divisor words_per_run;
  Divisor spacing;  // A strip with rows an nth as long works only in every nth turn.
};

template <typename Tiles>
struct Parameters {
  Rows rows;
  std::byte* packed;
  Divisor strip_count;
  uint32_t first_row;  // This launch's rows end at rows.count.
  CountedStrip strips[Tiles::kStrips];
};

template <Direction kDirection, typename Codec, typename Tiles>
__global__ void __launch_bounds__(Tiles::kThreads)
    PagedCopyKernel(const __grid_constant__ Parameters<Tiles> p) {
  constexpr bool kScatter = kDirection == Direction::kScatter;
  using Source = std::conditional_t<kScatter, typename Codec::Packed, typename Codec::Paged>;
  // The strips take turns, so that the parts of a row move at about the same time.
  constexpr bool kTakesTurns = Tiles::kStrips > 1;
  const auto& [strip, words_per_row, words_per_run, spacing] =
      p.strips[kTakesTurns ? blockIdx.x % p.strip_count : 0];
  uint32_t tile = blockIdx.x;
  if constexpr (kTakesTurns) {
    const uint32_t turn = blockIdx.x / p.strip_count;
    if (turn % spacing != 0) return;
    tile = turn / spacing;
  }

  // Each step is taken for all of the thread's words before the next, so their loads overlap. Do
  // not merge steps: a wait for one load can be a wait for others too, which puts them in series.
  struct {
    uint32_t row;
    uint32_t run;
    uint32_t column;
    std::byte* packed;
    int64_t slot = -1;
    std::byte* paged;  // Null if the row is skipped.
    float scale = 1;
    Source source;
  } words[Tiles::kWords];

  uint32_t number = tile * Tiles::kThreads * Tiles::kWords + threadIdx.x;
#pragma unroll
  for (uint32_t i = 0; i < Tiles::kWords; ++i) {
    auto& word = words[i];
    word.row = p.first_row + number / words_per_row;
    word.run = number % words_per_row / words_per_run;
    word.column = number % words_per_row % words_per_run;
    const uint32_t chunk = std::min(word.row, p.rows.count - 1) / p.rows.rows_per_chunk;
    word.packed = p.packed +
                  (Codec::kScaled ? chunk * p.rows.chunk_stride : p.rows.ChunkOffset(chunk)) +
                  p.rows.OffsetInChunk(strip, word.row, word.run) +
                  word.column * sizeof(typename Codec::Packed);
    number += Tiles::kThreads;
  }
#pragma unroll
  for (uint32_t i = 0; i < Tiles::kWords; ++i) {
    auto& word = words[i];
    if (word.row >= p.rows.count) continue;
    word.slot = p.rows.slots[word.row];
    if constexpr (kScatter) word.source = Source::Load(word.packed);
    if constexpr (Codec::kScaled) word.scale = strip.scales[word.run * strip.scale_stride];
  }
#pragma unroll
  for (uint32_t i = 0; i < Tiles::kWords; ++i) {
    auto& word = words[i];
    word.paged = p.rows.Skips(word.slot) ? nullptr
                                         : p.rows.PagedAddress(strip, word.slot, word.run) +
                                               word.column * sizeof(typename Codec::Paged);
  }
  if constexpr (!kScatter) {
#pragma unroll
    for (uint32_t i = 0; i < Tiles::kWords; ++i) {
      auto& word = words[i];
      if (word.paged != nullptr) word.source = Source::Load(word.paged);
    }
  }
#pragma unroll
  for (uint32_t i = 0; i < Tiles::kWords; ++i) {
    const auto& word = words[i];
    if (word.paged == nullptr) continue;
    if constexpr (kScatter) {
      Codec::Encode(word.source, word.scale).Store(word.paged);
    } else {
      Codec::Decode(word.source, word.scale).Store(word.packed);
    }
  }
}

template <Direction kDirection, typename Codec, typename Tiles>
cudaError_t LaunchTiles(const PagedCopy& copy, uint64_t row_words, cudaStream_t stream) {
  Parameters<Tiles> parameters{copy.rows, copy.packed, Divisor(copy.strips.size())};
  std::ranges::transform(copy.strips, parameters.strips, [&](const Strip& strip) {
    const uint32_t words = strip.run_bytes / sizeof(typename Codec::Paged);
    return CountedStrip{strip, Divisor(words * strip.runs), Divisor(words),
                        Divisor(row_words / (words * strip.runs))};
  });
  const auto kernel = PagedCopyKernel<kDirection, Codec, Tiles>;

  // A launch numbers fewer than 2^31 words.
  constexpr uint32_t kBlockWords = Tiles::kThreads * Tiles::kWords;
  const uint64_t most_rows = (INT_MAX - kBlockWords) / row_words;
  if (most_rows == 0) return cudaErrorInvalidValue;
  for (uint64_t first = 0; first < copy.rows.count; first += most_rows) {
    const uint64_t rows = std::min(most_rows, copy.rows.count - first);
    parameters.first_row = first;
    parameters.rows.count = first + rows;
    const dim3 grid((rows * row_words + kBlockWords - 1) / kBlockWords * copy.strips.size());
    void* arguments[] = {&parameters};
    if (const cudaError_t error =
            cudaLaunchKernel(kernel, grid, Tiles::kThreads, arguments, 0, stream)) {
      return error;
    }
  }
  return cudaSuccess;
}

template <Direction kDirection, typename Codec>
cudaError_t Launch(const PagedCopy& copy, cudaStream_t stream) {
  uint64_t row_words = 0;
  for (const Strip& strip : copy.strips) {
    row_words =
        std::max(row_words, uint64_t{strip.runs} * strip.run_bytes / sizeof(typename Codec::Paged));
  }
  // Only the usual codec gets a third kernel, as each one adds to the time of the build.
  if constexpr (std::is_same_v<Codec, RawCodec<16>>) {
    if (copy.strips.size() == Single::kStrips) {
      return LaunchTiles<kDirection, Codec, Single>(copy, row_words, stream);
    }
  }
  return copy.strips.size() <= Quick::kStrips && row_words * copy.rows.count <= kLargestQuickWords
             ? LaunchTiles<kDirection, Codec, Quick>(copy, row_words, stream)
             : LaunchTiles<kDirection, Codec, Bulk>(copy, row_words, stream);
}

// For each side, the most bytes, up to 16, that every address allows one access to take.
struct Alignment {
  uint64_t paged = 16;
  uint64_t packed = 16;
};

Alignment AlignmentOf(const PagedCopy& copy) {
  const auto bits_of = [](const std::byte* start, const Strides& strides) {
    return reinterpret_cast<uintptr_t>(start) | strides.page | strides.slot | strides.run;
  };
  Alignment bits;
  for (const Strip& strip : copy.strips) {
    bits.paged |= bits_of(strip.paged, strip.paged_strides) | strip.run_bytes;
    bits.packed |=
        bits_of(copy.packed + strip.packed_offset, strip.packed_strides) | copy.rows.chunk_stride;
  }
  return {bits.paged & -bits.paged, bits.packed & -bits.packed};
}

template <Direction kDirection, __nv_fp8_interpretation_t kFormat>
cudaError_t LaunchFloat8(const PagedCopy& copy, cudaStream_t stream) {
  return WithWideType(copy.quantisation->packed, [&]<typename Wide>(Wide) {
    // Encoding is bound by arithmetic, so it spreads each address over two loads.
    constexpr size_t kCount = (kDirection == Direction::kScatter ? 32 : 16) / sizeof(Wide);
    const Alignment alignment = AlignmentOf(copy);
    return alignment.paged >= kCount && alignment.packed == 16
               ? Launch<kDirection, Float8Codec<Wide, kFormat, kCount>>(copy, stream)
               : Launch<kDirection, Float8Codec<Wide, kFormat, 1>>(copy, stream);
  });
}

template <Direction kDirection>
cudaError_t LaunchWidest(const PagedCopy& copy, cudaStream_t stream) {
  if (copy.quantisation) {
    return copy.quantisation->paged == Element::kFloat8E4M3
               ? LaunchFloat8<kDirection, __NV_E4M3>(copy, stream)
               : LaunchFloat8<kDirection, __NV_E5M2>(copy, stream);
  }
  constexpr std::array kByWidth = {Launch<kDirection, RawCodec<1>>, Launch<kDirection, RawCodec<2>>,
                                   Launch<kDirection, RawCodec<4>>, Launch<kDirection, RawCodec<8>>,
                                   Launch<kDirection, RawCodec<16>>};
  const Alignment alignment = AlignmentOf(copy);
  return kByWidth[std::countr_zero(alignment.paged | alignment.packed)](copy, stream);
}

}  // namespace

cudaError_t LaunchPagedCopy(Direction direction, const PagedCopy& copy, cudaStream_t stream) {
  const auto launch = direction == Direction::kScatter ? LaunchWidest<Direction::kScatter>
                                                       : LaunchWidest<Direction::kGather>;
  PagedCopy some = copy;
  for (size_t first = 0; first < copy.strips.size(); first += Bulk::kStrips) {
    some.strips = copy.strips.subspan(first, std::min(Bulk::kStrips, copy.strips.size() - first));
    if (const cudaError_t error = launch(some, stream)) return error;
  }
  return cudaSuccess;
}

}  // namespace kvdepot::kernels
