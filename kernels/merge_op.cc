// Checks the library's merge, and lowers it to a MergePlan.

#include "kernels/launch.h"
#include "kernels/view_checks.h"

namespace kvdepot::kernels {
namespace {

HeadGrid GridOf(const View<3>& values) {
  return {static_cast<std::byte*>(values.data), ByteStride(values, 0), ByteStride(values, 1),
          ByteStride(values, 2)};
}

HeadGrid GridOf(const View<2>& log_sum_exp) {
  return {static_cast<std::byte*>(log_sum_exp.data), ByteStride(log_sum_exp, 1),
          ByteStride(log_sum_exp, 0)};
}

template <size_t kRank>
absl::Status CheckOutput(const char* name, const View<kRank>& output, const View<kRank>& first,
                         const View<kRank>& second) {
  KVD_RETURN_IF_ERROR(CheckView(name, output, first.element, first.sizes));
  for (const View<kRank>& input : {first, second}) {
    for (size_t axis = 0; axis < kRank && !IsEmpty(output); ++axis) {
      if (input.data == output.data && ByteStride(input, axis) != ByteStride(output, axis)) {
        return InvalidArgument("{} starts where an input does, so it must have its strides", name);
      }
    }
  }
  return CheckWritable(name, output);
}

absl::Status Check(const AttentionMerge& merge) {
  const auto& [first, second, values, log_sum_exp] = merge;
  const Element element = first.values.element;
  const auto [tokens, heads, dim] = first.values.sizes;
  if (IsFloat8(element)) {
    return InvalidArgument("first.values is {}; use float32, float16 or bfloat16", NameOf(element));
  }
  KVD_RETURN_IF_ERROR(CheckView("first.values", first.values, element, {tokens, heads, dim}));
  KVD_RETURN_IF_ERROR(CheckView("second.values", second.values, element, {tokens, heads, dim}));
  KVD_RETURN_IF_ERROR(
      CheckView("first.log_sum_exp", first.log_sum_exp, Element::kFloat32, {heads, tokens}));
  KVD_RETURN_IF_ERROR(
      CheckView("second.log_sum_exp", second.log_sum_exp, Element::kFloat32, {heads, tokens}));
  KVD_RETURN_IF_ERROR(CheckOutput("values", values, first.values, second.values));
  if (log_sum_exp) {
    KVD_RETURN_IF_ERROR(
        CheckOutput("log_sum_exp", *log_sum_exp, first.log_sum_exp, second.log_sum_exp));
  }
  if (dim == 0 || tokens * heads > 1 << 26) {
    return InvalidArgument(
        "first.values has the sizes {}; dim must not be 0, and tokens x heads "
        "must be at most 2^26",
        first.values.sizes);
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status MergeAttentionStates(const AttentionMerge& merge, Executor executor) {
  KVD_RETURN_IF_ERROR(Check(merge));
  if (IsEmpty(merge.values)) return absl::OkStatus();
  const auto [tokens, heads, dim] = merge.values.sizes;
  const MergePlan plan{
      .first = {GridOf(merge.first.values), GridOf(merge.first.log_sum_exp)},
      .second = {GridOf(merge.second.values), GridOf(merge.second.log_sum_exp)},
      .output = {GridOf(merge.values), GridOf(merge.log_sum_exp.value_or(View<2>()))},
      .element = merge.values.element,
      .tokens = static_cast<uint32_t>(tokens),
      .heads = static_cast<uint32_t>(heads),
      .dim = static_cast<uint32_t>(dim)};
  if (const auto stream = executor.stream()) return Enqueue(plan, *stream);
  RunMerge(plan);
  return absl::OkStatus();
}

}  // namespace kvdepot::kernels
