// The merge of attention states, against attention worked out in float64.

#include "common/limits.h"
#include "tests/kernels/kernel_test.h"

namespace kvdepot::test {
namespace {

using kernels::AttentionMerge;
using kernels::AttentionState;

// One query's attention over some keys.
struct Attended {
  std::vector<double> values;
  double log_sum_exp = 0;
};

// `values` has a row of `dim` for each score.
Attended Attend(std::span<const double> scores, std::span<const double> values, size_t dim) {
  Attended result{.values = std::vector<double>(dim), .log_sum_exp = -INFINITY};
  if (scores.empty()) return result;
  const double largest = std::ranges::max(scores);
  double total = 0;
  for (const double score : scores) total += std::exp(score - largest);
  for (size_t i = 0; i < values.size(); ++i) {
    result.values[i % dim] += std::exp(scores[i / dim] - largest) / total * values[i];
  }
  result.log_sum_exp = largest + std::log(total);
  return result;
}

class KernelsMerge : public KernelTest {
 protected:
  static AttentionState AddState(Arena& arena, Element element, std::array<int64_t, 3> sizes,
                                 bool ragged) {
    const size_t outer = ragged ? arena.Below(2) : 0;
    return {arena.Add<3>(element, sizes, {outer, 1 - outer, 2}, ragged),
            arena.Add<2>(Element::kFloat32, {sizes[1], sizes[0]}, {outer, 1 - outer}, ragged)};
  }

  // An empty side gets an infinity of either sign, and NaN for its values.
  static void Put(Arena& arena, const AttentionState& state, int64_t token, int64_t head,
                  const Attended& side) {
    const bool empty = std::isinf(side.log_sum_exp);
    const double sign = empty && arena.Below(2) == 0 ? -1 : 1;
    Encode(Element::kFloat32, static_cast<float>(sign * side.log_sum_exp),
           arena.At(state.log_sum_exp, {head, token}));
    for (int64_t i = 0; i < std::ssize(side.values); ++i) {
      Encode(state.values.element, empty ? NAN : static_cast<float>(side.values[i]),
             arena.At(state.values, {token, head, i}));
    }
  }

  // Splits a random sequence for each token and head between the inputs. Returns the whole's
  // attention.
  static std::vector<Attended> Prepare(Arena& arena, const AttentionMerge& merge) {
    const auto [tokens, heads, dim] = merge.values.sizes;
    std::uniform_real_distribution<double> unit(-1, 1);
    std::vector<Attended> wholes;
    for (int64_t n = 0; n < tokens * heads; ++n) {
      std::vector<double> scores(arena.Below(7));
      std::vector<double> values(scores.size() * dim);
      const double spread = arena.Below(8) == 0 ? 150 : 4;  // Past where exp overflows in float32.
      for (double& score : scores) score = spread * unit(arena.random());
      for (double& value : values) value = unit(arena.random());
      const size_t cut = arena.Below(std::ssize(scores) + 1);
      Put(arena, merge.first, n / heads, n % heads,
          Attend(std::span(scores).first(cut), std::span(values).first(cut * dim), dim));
      Put(arena, merge.second, n / heads, n % heads,
          Attend(std::span(scores).subspan(cut), std::span(values).subspan(cut * dim), dim));
      wholes.push_back(Attend(scores, values, dim));
    }
    return wholes;
  }

  // Checks an output element, and puts back what was there, so that stray writes show at the end.
  static void Take(Arena& arena, const Bytes& before, Element element, std::byte* at,
                   double expected, double tolerance) {
    if (std::isinf(expected)) {
      ASSERT_EQ(Decode(element, at), expected);
    } else {
      ASSERT_NEAR(Decode(element, at), expected, tolerance);
    }
    std::memcpy(at, &before[at - arena.image().data()], BytesOf(element));
  }
};
ON_BOTH_BACK_ENDS(KernelsMerge);

TEST_P(KernelsMerge, TwoHalvesEqualAttentionOverTheWhole) {
  // Values are below 1. The inputs and the output are each rounded once, by half a step at most;
  // a log-sum-exp's own rounding moves the weights by a quarter of its size.
  constexpr std::array kSteps = {0x1p-24, 0x1p-11, 0x1p-8};
  Arena arena(backend(), 8 * kMiB, 0);
  for (uint64_t seed = 0; seed < 240; ++seed) {
    SCOPED_TRACE(seed);
    arena.Reset(seed);
    const Element element = kWideElements.at(seed % 3);
    const bool ragged = arena.Below(2) == 0;
    const std::array<int64_t, 3> sizes = {
        arena.Below(9), arena.Below(6) + 1,
        arena.Below(3) == 0 ? 8 << arena.Below(7) : (arena.Below(20) + 1) << arena.Below(5)};
    std::array<AttentionState, 3> states;
    for (AttentionState& state : states) state = AddState(arena, element, sizes, ragged);
    AttentionMerge merge{states[0], states[1], states.at(arena.Below(3)).values};  // In place too.
    if (arena.Below(4) > 0) merge.log_sum_exp = states.at(arena.Below(3)).log_sum_exp;
    const std::vector<Attended> wholes = Prepare(arena, merge);

    arena.Upload();
    ASSERT_OK(MergeAttentionStates(merge, executor()));
    const Bytes before = std::exchange(arena.image(), arena.Download());
    for (int64_t n = 0; n < std::ssize(wholes); ++n) {
      const double sum = wholes[n].log_sum_exp;
      const double sum_error = std::isinf(sum) ? 0 : 0x1p-22 * (2 + std::fabs(sum));
      for (int64_t i = 0; i < sizes[2]; ++i) {
        Take(arena, before, element, arena.At(merge.values, {n / sizes[1], n % sizes[1], i}),
             wholes[n].values[i], std::isinf(sum) ? 0 : kSteps.at(seed % 3) + sum_error);
      }
      if (merge.log_sum_exp) {
        Take(arena, before, Element::kFloat32,
             arena.At(*merge.log_sum_exp, {n % sizes[1], n / sizes[1]}), sum, sum_error);
      }
    }
    ASSERT_TRUE(arena.image() == before);
  }
}

TEST_P(KernelsMerge, BadArgumentsAreRefusedByNameAndWriteNothing) {
  Arena arena(backend(), kMiB, 0);
  const auto state = [&] { return AddState(arena, Element::kFloat16, {4, 4, 8}, false); };
  const AttentionMerge good{state(), state(), state().values, state().log_sum_exp};
  const std::vector<std::pair<std::string, std::function<void(AttentionMerge&)>>> cases = {
      {"first.values is float8_e4m3",
       [](auto& m) { m.first.values.element = Element::kFloat8E4M3; }},
      {"second.values is bfloat16", [](auto& m) { m.second.values.element = Element::kBFloat16; }},
      {"first.log_sum_exp is float16",
       [](auto& m) { m.first.log_sum_exp.element = Element::kFloat16; }},
      {"second.log_sum_exp has the sizes [4, 3]",
       [](auto& m) { m.second.log_sum_exp.sizes[1] = 3; }},
      {"values has the sizes [4, 4, 4]", [](auto& m) { m.values.sizes[2] = 4; }},
      {"log_sum_exp is written", [](auto& m) { m.log_sum_exp->strides[0] = 0; }},
      {"must have its strides",
       [](auto& m) {
         m.values = m.second.values;
         std::swap(m.values.strides[0], m.values.strides[1]);
       }},
  };
  arena.Upload();
  for (const auto& [text, spoil] : cases) {
    AttentionMerge merge = good;
    spoil(merge);
    EXPECT_THAT(MergeAttentionStates(merge, executor()),
                FailsWith(StatusCode::kInvalidArgument, text));
  }
  EXPECT_TRUE(arena.Download() == arena.image());
}

}  // namespace
}  // namespace kvdepot::test
