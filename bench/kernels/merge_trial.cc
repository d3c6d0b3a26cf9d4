#include <cmath>
#include <vector>

#include "bench/kernels/trials.h"
#include "kernels/elements_cpu.h"
#include "kvdepot/kernels.h"

namespace kvdepot::bench {
namespace {

using kernels::Element;

constexpr int64_t kQueryHeads = 64;
constexpr int64_t kHeadSize = 128;
constexpr int64_t kTokenBytes = kQueryHeads * kHeadSize * 2;
constexpr int64_t kTokenSumBytes = kQueryHeads * sizeof(float);

// The two inputs and the output.
using States = std::array<kernels::AttentionState, 3>;

// `count` of the `tokens` tokens whose log-sum-exps start at `sums`.
kernels::AttentionState StateAt(void* values, void* sums, int64_t count, int64_t tokens) {
  return {{values,
           Element::kFloat16,
           {count, kQueryHeads, kHeadSize},
           {kQueryHeads * kHeadSize, kHeadSize, 1}},
          {sums, Element::kFloat32, {kQueryHeads, count}, {tokens, 1}}};
}

absl::Status Merge(const States& states, kernels::Executor executor) {
  return MergeAttentionStates({states[0], states[1], states[2].values, states[2].log_sum_exp},
                              executor);
}

// Compares `count` tokens from `first` on with the CPU twin.
absl::Status Check(Rig& rig, const States& on_gpu, int64_t first, int64_t count) {
  const int64_t tokens = on_gpu[0].values.sizes[0];
  std::array<std::vector<std::byte>, 3> values;
  std::array<std::vector<float>, 3> sums;
  States on_host;
  for (size_t i = 0; i < on_host.size(); ++i) {
    values[i].resize(count * kTokenBytes);
    sums[i].resize(kQueryHeads * tokens);
    KVD_RETURN_IF_ERROR(rig.Copy(
        values[i].data(), static_cast<std::byte*>(on_gpu[i].values.data) + first * kTokenBytes,
        values[i].size()));
    KVD_RETURN_IF_ERROR(
        rig.Copy(sums[i].data(), on_gpu[i].log_sum_exp.data, tokens * kTokenSumBytes));
    on_host[i] = StateAt(values[i].data(), &sums[i][first], count, tokens);
  }
  const std::vector<std::byte> gpu_values = values[2];
  const std::vector<float> gpu_sums = sums[2];
  KVD_RETURN_IF_ERROR(Merge(on_host, kernels::Executor::Cpu()));

  // The inputs are below 2, so this is one step of float16.
  const auto close = [](float a, float b) { return std::fabs(a - b) <= 0x1p-10F; };
  bool agree = std::ranges::equal(gpu_sums, sums[2], close);
  for (size_t at = 0; at < gpu_values.size(); at += 2) {
    agree = agree && close(ReadElement(Element::kFloat16, &gpu_values[at]),
                           ReadElement(Element::kFloat16, &values[2][at]));
  }
  return agree ? absl::OkStatus() : absl::DataLossError("the merge disagrees with its CPU twin");
}

}  // namespace

absl::StatusOr<KernelTiming> TimeMerge(Rig& rig, int tokens) {
  KernelTiming timing{.traffic =
                          static_cast<uint64_t>(3 * (kTokenBytes + kTokenSumBytes) * tokens)};
  const size_t sets = Rig::SetsFor(timing.traffic);
  KVD_ASSIGN_OR_RETURN(const Buffer values, rig.RandomBuffer(3 * sets * tokens * kTokenBytes));
  KVD_ASSIGN_OR_RETURN(const Buffer sums, rig.RandomBuffer(3 * sets * tokens * kTokenSumBytes));
  const auto states_of = [&](size_t set) {
    States states;
    for (size_t i = 0; i < states.size(); ++i) {
      const size_t before = (i * sets + set) * tokens;
      states[i] = StateAt(values.at(before * kTokenBytes), sums.at(before * kTokenSumBytes), tokens,
                          tokens);
    }
    return states;
  };
  KVD_ASSIGN_OR_RETURN(timing.microseconds, rig.Microseconds(sets, [&](size_t set) {
    return Merge(states_of(set), kernels::Executor::Stream(rig.stream()));
  }));
  const int count = std::min(tokens, 64);
  KVD_RETURN_IF_ERROR(Check(rig, states_of(0), 0, count));
  KVD_RETURN_IF_ERROR(Check(rig, states_of(sets - 1), tokens - count, count));
  return timing;
}

}  // namespace kvdepot::bench
