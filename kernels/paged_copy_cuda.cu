#include <algorithm>
#include <climits>

#include "kernels/paged_copy_cuda.h"

namespace kvdepot::kernels {
namespace {

// A warp moves one tile: a stretch of one strip of one row. Each thread has all its loads in
// flight before its first store.
constexpr uint32_t kWarpThreads = 32;
constexpr uint32_t kWarpsPerBlock = 4;
constexpr uint32_t kWordsPerThread = 4;
constexpr uint32_t kWordsPerTile = kWarpThreads * kWordsPerThread;

// The strips travel as kernel parameters, which hold 4 KiB, so a launch needs no GPU memory.
constexpr size_t kStripsPerLaunch = 48;

struct Parameters {
  Rows rows;
  std::byte* packed;
  uint32_t tiles_per_row;
  Strip strips[kStripsPerLaunch];
};

template <Direction kDirection, typename Word>
__global__ void __launch_bounds__(kWarpThreads* kWarpsPerBlock)
    PagedCopyKernel(const __grid_constant__ Parameters p) {
  const uint32_t tile = blockIdx.x * kWarpsPerBlock + threadIdx.y;
  const uint32_t row = tile / p.tiles_per_row;
  if (row >= p.rows.count) return;
  const int64_t slot = p.rows.slots[row];
  if (p.rows.Skips(slot)) return;

  const Strip& strip = p.strips[blockIdx.y];
  std::byte* const paged = p.rows.PagedAddress(strip, static_cast<uint32_t>(slot));
  std::byte* const packed = p.packed + p.rows.PackedOffset(strip, row);
  const uint32_t words_per_run = strip.run_bytes / sizeof(Word);
  const uint32_t first_word = tile % p.tiles_per_row * kWordsPerTile + threadIdx.x;

  Word words[kWordsPerThread];
  Word* targets[kWordsPerThread];
#pragma unroll
  for (uint32_t i = 0; i < kWordsPerThread; ++i) {
    const uint32_t word = first_word + i * kWarpThreads;
    const uint32_t run = word / words_per_run;
    const uint32_t column = word % words_per_run;
    Word* const in_paged = reinterpret_cast<Word*>(paged + run * strip.paged_strides.run) + column;
    Word* const in_packed =
        reinterpret_cast<Word*>(packed + run * strip.packed_strides.run) + column;
    targets[i] = nullptr;
    if (run < strip.runs) {
      words[i] = __ldcs(kDirection == Direction::kScatter ? in_packed : in_paged);
      targets[i] = kDirection == Direction::kScatter ? in_paged : in_packed;
    }
  }
#pragma unroll
  for (uint32_t i = 0; i < kWordsPerThread; ++i) {
    if (targets[i] != nullptr) __stwb(targets[i], words[i]);
  }
}

template <typename Word>
cudaError_t Launch(Direction direction, const PagedCopy& copy, cudaStream_t stream) {
  uint64_t row_bytes = 0;
  for (const Strip& strip : copy.strips) {
    row_bytes = std::max(row_bytes, uint64_t{strip.runs} * strip.run_bytes);
  }
  const uint64_t tiles_per_row = (row_bytes / sizeof(Word) + kWordsPerTile - 1) / kWordsPerTile;
  const uint64_t tiles = tiles_per_row * copy.rows.count;
  if (tiles == 0) return cudaSuccess;
  if (row_bytes > INT_MAX || tiles > INT_MAX) return cudaErrorInvalidValue;

  Parameters parameters{copy.rows, copy.packed, static_cast<uint32_t>(tiles_per_row), {}};
  std::copy(copy.strips.begin(), copy.strips.end(), parameters.strips);
  const dim3 grid((tiles + kWarpsPerBlock - 1) / kWarpsPerBlock, copy.strips.size());
  const dim3 block(kWarpThreads, kWarpsPerBlock);
  if (direction == Direction::kScatter) {
    PagedCopyKernel<Direction::kScatter, Word><<<grid, block, 0, stream>>>(parameters);
  } else {
    PagedCopyKernel<Direction::kGather, Word><<<grid, block, 0, stream>>>(parameters);
  }
  return cudaGetLastError();
}

// The largest power of two, up to 16, that divides every address and length.
uint64_t AlignmentOf(const PagedCopy& copy) {
  uint64_t bits = 16 | copy.rows.chunk_stride;
  for (const Strip& strip : copy.strips) {
    bits |= reinterpret_cast<uintptr_t>(strip.paged) | strip.run_bytes |
            (reinterpret_cast<uintptr_t>(copy.packed) + strip.packed_offset);
    for (const Strides& strides : {strip.paged_strides, strip.packed_strides}) {
      bits |= strides.page | strides.slot | strides.run;
    }
  }
  return bits & -bits;
}

cudaError_t LaunchWidest(Direction direction, const PagedCopy& copy, cudaStream_t stream) {
  switch (AlignmentOf(copy)) {
    case 16:
      return Launch<uint4>(direction, copy, stream);
    case 8:
      return Launch<uint2>(direction, copy, stream);
    case 4:
      return Launch<uint32_t>(direction, copy, stream);
    case 2:
      return Launch<uint16_t>(direction, copy, stream);
    default:
      return Launch<uint8_t>(direction, copy, stream);
  }
}

}  // namespace

cudaError_t LaunchPagedCopy(Direction direction, const PagedCopy& copy, cudaStream_t stream) {
  PagedCopy some = copy;
  for (size_t first = 0; first < copy.strips.size(); first += kStripsPerLaunch) {
    some.strips =
        copy.strips.subspan(first, std::min(kStripsPerLaunch, copy.strips.size() - first));
    if (const cudaError_t error = LaunchWidest(direction, some, stream)) return error;
  }
  return cudaSuccess;
}

}  // namespace kvdepot::kernels
