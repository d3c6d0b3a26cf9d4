#include "bench/kernels/baselines.h"
#include "bench/kernels/trials.h"
#include "client/harness/paged_worker.h"
#include "kvdepot/kernels.h"

namespace kvdepot::bench {
namespace {

using kernels::Element;

constexpr int64_t kBlockSize = 16;
constexpr int kHeads = 8;
constexpr int kDim = 128;
constexpr int kLatent = 512;
constexpr int kRotary = 64;
constexpr int64_t kWideBytes = 2;

class CacheTrial {
 public:
  CacheTrial(Rig& rig, CacheCase kind, int tokens)
      : rig_(rig),
        kind_(kind),
        tokens_(tokens),
        row_(kind.mla ? kLatent + kRotary : 2 * kHeads * kDim),
        cached_(kind.float8 ? Element::kFloat8E4M3 : Element::kBFloat16),
        traffic_(tokens * row_ * (kWideBytes + BytesOf(cached_))),
        sets_(Rig::SetsFor(traffic_)),
        blocks_(static_cast<int64_t>(sets_) * tokens / kBlockSize + 1) {}

  absl::StatusOr<KernelTiming> Run() {
    KVD_RETURN_IF_ERROR(SetUp());
    KernelTiming timing{.traffic = traffic_};
    const Buffer& destination = kind_.gather ? rows_ : cache_;

    KVD_RETURN_IF_ERROR(rig_.Fill(destination, 0));
    KVD_ASSIGN_OR_RETURN(timing.microseconds,
                         rig_.Microseconds(sets_, [this](size_t set) { return LaunchOurs(set); }));
    KVD_ASSIGN_OR_RETURN(const uint64_t ours, rig_.Digest(destination));

    KVD_RETURN_IF_ERROR(rig_.Fill(destination, 0));
    KVD_ASSIGN_OR_RETURN(timing.baseline_microseconds, rig_.Microseconds(sets_, [this](size_t set) {
      return cuda::Check(LaunchPlainCopy(Describe(set), rig_.stream()), "LaunchPlainCopy");
    }));
    KVD_ASSIGN_OR_RETURN(const uint64_t plain, rig_.Digest(destination));
    if (ours != plain)
      return absl::DataLossError("the kernel and the plain form wrote different bytes");
    return timing;
  }

 private:
  absl::Status SetUp() {
    const std::vector<int64_t> slots = harness::Shuffled(blocks_ * kBlockSize, sets_ * tokens_, 1);
    const float scale = 0.037F;
    KVD_ASSIGN_OR_RETURN(rows_, rig_.RandomBuffer(slots.size() * row_ * kWideBytes));
    KVD_ASSIGN_OR_RETURN(cache_, rig_.RandomBuffer(blocks_ * kBlockSize * row_ * BytesOf(cached_)));
    KVD_ASSIGN_OR_RETURN(slots_, rig_.RandomBuffer(std::span(slots).size_bytes()));
    KVD_ASSIGN_OR_RETURN(scale_, rig_.RandomBuffer(sizeof scale));
    KVD_RETURN_IF_ERROR(rig_.Copy(slots_.at(0), slots.data(), slots_.bytes));
    return rig_.Copy(scale_.at(0), &scale, sizeof scale);
  }

  // Both parts of the tokens are slices of one tensor.
  PlainCopy Describe(size_t set) const {
    const int heads = kind_.mla ? 1 : kHeads;
    const int64_t first_width = kind_.mla ? kLatent : kHeads * kDim;
    const int64_t second_in_cache = kind_.mla ? kLatent : kBlockSize * first_width;
    std::byte* const rows = rows_.at(set * tokens_ * row_ * kWideBytes);
    return {
        .first = {rows, cache_.at(0), row_, heads, kind_.mla ? kLatent : kDim},
        .second = {rows + first_width * kWideBytes, cache_.at(second_in_cache * BytesOf(cached_)),
                   row_, heads, kind_.mla ? kRotary : kDim},
        .slots = reinterpret_cast<const int64_t*>(slots_.at(0)) + set * tokens_,
        .scale = kind_.float8 ? reinterpret_cast<const float*>(scale_.at(0)) : nullptr,
        .tokens = tokens_,
        .block_size = kBlockSize,
        .block_stride = kBlockSize * row_,
        .slot_stride = kind_.mla ? row_ : first_width,
        .head_stride = kDim,
        .gather = kind_.gather};
  }

  absl::Status LaunchOurs(size_t set) const {
    const PlainCopy plain = Describe(set);
    const std::span slots(plain.slots, tokens_);
    const std::span scale(plain.scale, kind_.float8 ? 1 : 0);
    const auto executor = kernels::Executor::Stream(rig_.stream());
    if (kind_.mla) {
      const auto part = [&](const PlainCopy::Part& own) {
        return kernels::View<2>{own.tokens, Element::kBFloat16, {tokens_, own.dim}, {row_, 1}};
      };
      const kernels::View<3> cache{
          cache_.at(0), cached_, {blocks_, kBlockSize, row_}, {plain.block_stride, row_, 1}};
      return (kind_.gather ? kernels::GatherMla : kernels::ScatterMla)(
          {part(plain.first), part(plain.second), cache, slots, scale}, executor);
    }
    const auto part = [&](const PlainCopy::Part& own) {
      return kernels::View<3>{
          own.tokens, Element::kBFloat16, {tokens_, kHeads, kDim}, {row_, kDim, 1}};
    };
    const auto cache = [&](const PlainCopy::Part& own) {
      return kernels::View<4>{own.cache,
                              cached_,
                              {blocks_, kBlockSize, kHeads, kDim},
                              {plain.block_stride, plain.slot_stride, kDim, 1}};
    };
    return (kind_.gather ? kernels::GatherKv : kernels::ScatterKv)(
        {part(plain.first), part(plain.second), cache(plain.first), cache(plain.second), slots,
         scale, scale},
        executor);
  }

  Rig& rig_;
  const CacheCase kind_;
  const int tokens_;
  const int64_t row_;  // A token's elements.
  const Element cached_;
  const uint64_t traffic_;
  const size_t sets_;
  const int64_t blocks_;

  Buffer rows_;
  Buffer cache_;
  Buffer slots_;
  Buffer scale_;
};

}  // namespace

absl::StatusOr<KernelTiming> TimeCacheCopy(Rig& rig, CacheCase kind, int tokens) {
  return CacheTrial(rig, kind, tokens).Run();
}

}  // namespace kvdepot::bench
