// Cache scatter and gather, FP8, and the merge of attention states, on a CUDA stream or the CPU.
// docs/kernels.md has an example and the measurements.

#pragma once

#include <absl/status/status.h>

#include <array>
#include <cstdint>
#include <optional>
#include <span>

#include "kvdepot/element.h"

struct CUstream_st;

namespace kvdepot::kernels {

// A strided tensor. Its axes are in the order that each operation states, whatever their order in
// memory: addresses come from the strides alone.
template <size_t kRank>
struct View {
  void* data = nullptr;  // Aligned to one element.
  Element element = Element::kFloat32;
  std::array<int64_t, kRank> sizes{};
  std::array<int64_t, kRank> strides{};  // In elements, and not negative.
};

// Where an operation runs, and so where all its memory is, slots and scales included. On the CPU it
// has ended when the call returns. On a stream it has been enqueued; it needs no memory of its own,
// never synchronises, and can be captured in a graph.
class Executor {
 public:
  static Executor Cpu() { return Executor(std::nullopt); }
  static Executor Stream(CUstream_st* stream) { return Executor(stream); }

  const std::optional<CUstream_st*>& stream() const { return stream_; }

 private:
  explicit Executor(std::optional<CUstream_st*> stream) : stream_(stream) {}

  std::optional<CUstream_st*> stream_;
};

// Token i goes with slot slots[i], which is block x block size + place in the block. A slot that is
// negative or past the end of the cache is skipped. There may be fewer slots than tokens.
//
// A cache of the tokens' own element is copied bit for bit. An FP8 cache holds saturate(x / scale),
// and gives back value x scale; it needs one scale, or one for each head.
struct KvCopy {
  View<3> keys;  // [tokens, heads, dim]
  View<3> values;
  View<4> key_cache;  // [blocks, block size, heads, dim]
  View<4> value_cache;
  std::span<const int64_t> slots;
  std::span<const float> key_scales;
  std::span<const float> value_scales;
};

// As KvCopy, for a cache whose entries each join a latent part and a rotary part.
struct MlaCopy {
  View<2> latent;  // [tokens, latent dim]
  View<2> rotary;  // [tokens, rotary dim]
  View<3> cache;   // [blocks, block size, latent dim + rotary dim]
  std::span<const int64_t> slots;
  std::span<const float> scale;
};

// Scatter writes the cache, and gather writes the tokens. On an error nothing is written.
absl::Status ScatterKv(const KvCopy& copy, Executor executor);  // vLLM's reshape_and_cache
absl::Status GatherKv(const KvCopy& copy, Executor executor);
absl::Status ScatterMla(const MlaCopy& copy, Executor executor);  // concat_and_cache_mla
absl::Status GatherMla(const MlaCopy& copy, Executor executor);

// Attention over part of a sequence.
struct AttentionState {
  View<3> values;  // [tokens, heads, dim] in float32, float16 or bfloat16
  // The natural logarithm of the softmax's denominator: [heads, tokens] in float32. An infinity of
  // either sign says that the part is empty, and its values are then ignored.
  View<2> log_sum_exp;
};

struct AttentionMerge {
  AttentionState first;
  AttentionState second;
  // Each output is apart from the inputs, or is exactly one of them.
  View<3> values;
  std::optional<View<2>> log_sum_exp;
};

// Gives attention over both parts. Two empty parts give zeros, and a log-sum-exp of minus infinity.
absl::Status MergeAttentionStates(const AttentionMerge& merge,
                                  Executor executor);  // merge_attn_states

}  // namespace kvdepot::kernels
