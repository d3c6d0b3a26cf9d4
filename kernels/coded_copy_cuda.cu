#include <climits>

#include "kernels/coded_copy_cuda.h"

namespace kvdepot::kernels {
namespace {

using Place = FrameFormat::Place;

constexpr uint32_t kThreads = 256;
constexpr size_t kStripsInLaunch = 32;  // Strips are passed as kernel parameters.

// A thread takes one word: eight elements, or one where the runs are not whole groups. A strip's
// words are numbered row after row, so eight neighbouring threads hold one group.
struct Parameters {
  Rows rows;
  std::byte* packed;
  FrameFormat format;
  uint8_t* overflowed;
  uint32_t first_row;  // This launch's rows end at rows.count.
  struct {
    Strip strip;
    Divisor words_per_row;
    Divisor words_per_run;
  } strips[kStripsInLaunch];
};

struct Word {
  std::byte* paged;  // Null if the thread has nothing to do.
  Place place;
  uint32_t chunk;
};

template <uint32_t kBytes>
__device__ Word WordOfThread(const Parameters& p) {
  const auto& [strip, words_per_row, words_per_run] = p.strips[blockIdx.y];
  const uint32_t number = blockIdx.x * kThreads + threadIdx.x;
  const uint32_t row = p.first_row + number / words_per_row;
  if (row >= p.rows.count) return {};
  const int64_t slot = p.rows.slots[row];
  if (p.rows.Skips(slot)) return {};
  const uint32_t run = number % words_per_row / words_per_run;
  const uint32_t column = number % words_per_row % words_per_run * kBytes;
  const uint32_t chunk = row / p.rows.rows_per_chunk;
  return {p.rows.PagedAddress(strip, slot, run) + column,
          p.format.PlaceOf(p.packed + p.rows.ChunkOffset(chunk),
                           p.rows.OffsetInChunk(strip, row, run) + column),
          chunk};
}

template <typename T>
__device__ T& At(std::byte* frame, uint32_t offset) {
  return *reinterpret_cast<T*>(frame + offset);
}

// One block for each frame.
__global__ void ClearTablesKernel(Rows rows, std::byte* first_frame, FrameFormat format) {
  std::byte* const frame =
      first_frame + rows.ChunkOffset(blockIdx.x) + size_t{blockIdx.y} * format.bytes();
  for (uint32_t at = format.end_of_bases() + threadIdx.x; at < format.bytes(); at += blockDim.x) {
    frame[at] = std::byte{0};
  }
}

// Data that does not compress escapes everywhere, so all give up on a frame once one has.
__device__ void Escape(const Parameters& p, Place place, uint32_t chunk, uint32_t exponent) {
  uint32_t& mark = At<uint32_t>(place.frame, p.format.overflow_mark());
  const auto take = [&mark](uint32_t* slot, uint32_t entry) {
    return __ldcg(&mark) != 0 || (__ldcg(slot) == 0 && atomicCAS(slot, 0, entry) == 0);
  };
  if (!p.format.AddEscape(place, exponent, take) && atomicExch(&mark, 1) == 0) {
    p.overflowed[chunk] = 1;
  }
}

// Left to itself, the compiler spills registers to fit more blocks than four.
__global__ void __launch_bounds__(kThreads, 4) EncodeKernel(const __grid_constant__ Parameters p) {
  const auto [paged, place, chunk] = WordOfThread<16>(p);
  const uint4 word = paged != nullptr ? At<uint4>(paged, 0) : uint4{};
  const uint32_t pairs[] = {word.x, word.y, word.z, word.w};
  uint32_t base = 0;
#pragma unroll
  for (uint32_t i = 0; i < 8; ++i) {
    base = max(base, FrameFormat::ExponentOf(pairs[i / 2] >> (i % 2 * 16)));
  }
#pragma unroll
  for (uint32_t lanes = 1; lanes < FrameFormat::kGroupElements / 8; lanes *= 2) {
    base = max(base, __shfl_xor_sync(~0U, base, lanes));
  }
  if (paged == nullptr) return;

  uint64_t rests = 0;
  uint32_t codes = 0;
#pragma unroll
  for (uint32_t i = 0; i < 8; ++i) {
    const uint32_t value = pairs[i / 2] >> (i % 2 * 16);
    const uint32_t exponent = FrameFormat::ExponentOf(value);
    const uint32_t code = FrameFormat::CodeOf(exponent, base);
    rests |= uint64_t{FrameFormat::RestOf(value)} << (8 * i);
    codes |= code << (4 * i);
    if (code == FrameFormat::kEscape && exponent != 0) {
      Escape(p, {place.frame, place.element + i}, chunk, exponent);
    }
  }
  At<uint64_t>(place.frame, place.element) = rests;
  At<uint32_t>(place.frame, p.format.codes() + place.element / 2) = codes;
  if (place.element % FrameFormat::kGroupElements == 0) {
    At<uint8_t>(place.frame, p.format.bases() + place.element / FrameFormat::kGroupElements) = base;
  }
}

__global__ void __launch_bounds__(kThreads) DecodeKernel(const __grid_constant__ Parameters p) {
  const auto [paged, place, chunk] = WordOfThread<16>(p);
  if (paged == nullptr) return;
  const auto rests = At<uint64_t>(place.frame, place.element);
  const auto codes = At<uint32_t>(place.frame, p.format.codes() + place.element / 2);
  const auto base =
      At<uint8_t>(place.frame, p.format.bases() + place.element / FrameFormat::kGroupElements);
  uint32_t pairs[4] = {};
#pragma unroll
  for (uint32_t i = 0; i < 8; ++i) {
    pairs[i / 2] |= p.format.Decode({place.frame, place.element + i}, rests >> (8 * i) & 0xFF,
                                    codes >> (4 * i) & 0xF, base)
                    << (i % 2 * 16);
  }
  At<uint4>(paged, 0) = {pairs[0], pairs[1], pairs[2], pairs[3]};
}

// Any strides, and any alignment.
__global__ void __launch_bounds__(kThreads)
    DecodeElementsKernel(const __grid_constant__ Parameters p) {
  const auto [paged, place, chunk] = WordOfThread<2>(p);
  if (paged == nullptr) return;
  const uint32_t value = p.format.Decode(place);
  paged[0] = static_cast<std::byte>(value);
  paged[1] = static_cast<std::byte>(value >> 8);
}

cudaError_t LaunchStrips(void (*kernel)(Parameters), uint32_t word_bytes, const CodedCopy& copy,
                         std::span<const Strip> strips, cudaStream_t stream) {
  Parameters parameters{copy.rows, copy.packed, copy.format, copy.overflowed};
  uint64_t row_words = 0;
  for (size_t i = 0; i < strips.size(); ++i) {
    const uint32_t words = strips[i].run_bytes / word_bytes;
    parameters.strips[i] = {strips[i], Divisor(words * strips[i].runs), Divisor(words)};
    row_words = std::max<uint64_t>(row_words, words * strips[i].runs);
  }
  // A launch numbers fewer than 2^31 words.
  const uint64_t most_rows = (INT_MAX - kThreads) / row_words;
  for (uint64_t first = 0; first < copy.rows.count; first += most_rows) {
    const uint64_t rows = std::min(most_rows, copy.rows.count - first);
    parameters.first_row = first;
    parameters.rows.count = first + rows;
    const dim3 grid((rows * row_words + kThreads - 1) / kThreads, strips.size());
    void* arguments[] = {&parameters};
    if (const cudaError_t error = cudaLaunchKernel(kernel, grid, kThreads, arguments, 0, stream)) {
      return error;
    }
  }
  return cudaSuccess;
}

}  // namespace

cudaError_t LaunchCodedCopy(Direction direction, const CodedCopy& copy, cudaStream_t stream) {
  const bool wide = IsWholeGroups(copy.strips);
  auto kernel = wide ? DecodeKernel : DecodeElementsKernel;
  if (direction == Direction::kGather) {
    if (!wide) return cudaErrorInvalidValue;
    kernel = EncodeKernel;
    const dim3 frames(copy.rows.count / copy.rows.rows_per_chunk, copy.layers);
    ClearTablesKernel<<<frames, 64, 0, stream>>>(
        copy.rows, copy.packed + size_t{copy.first_layer} * copy.format.bytes(), copy.format);
    if (const cudaError_t error = cudaGetLastError()) return error;
  }
  for (size_t first = 0; first < copy.strips.size(); first += kStripsInLaunch) {
    const auto some =
        copy.strips.subspan(first, std::min(kStripsInLaunch, copy.strips.size() - first));
    if (const cudaError_t error = LaunchStrips(kernel, wide ? 16 : 2, copy, some, stream)) {
      return error;
    }
  }
  return cudaSuccess;
}

}  // namespace kvdepot::kernels
