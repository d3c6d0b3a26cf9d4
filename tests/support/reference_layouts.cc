#include "tests/support/reference_layouts.h"

#include <numeric>

#include "tests/support/example_layers.h"

namespace kvdepot::test {
namespace {

using enum AxisRole;

constexpr size_t kL = ReferenceLayout::kLayers;
constexpr size_t kB = ReferenceLayout::kBlocks;
constexpr size_t kT = ReferenceLayout::kTokensPerBlock;
constexpr size_t kH = 3;
constexpr size_t kD = 16;
constexpr size_t kPageElements = kT * kH * kD;
constexpr size_t kLayerElements = 2 * kB * kPageElements;

using Describe = decltype(ReferenceLayout::describe);

// One tensor for each of `offsets`, and layers `pitch` apart. All in elements.
Describe Strided(const std::vector<Axis>& axes, size_t pitch,
                 const std::vector<size_t>& offsets = {0}, const Layer& base = {}) {
  return [=](size_t index, std::byte* data, uint64_t bytes) {
    Layer layer = base;
    for (const size_t offset : offsets) {
      Tensor& tensor =
          layer.tensors.emplace_back(Tensor{data + (index * pitch + offset) * bytes, axes});
      for (Axis& axis : tensor.axes) axis.stride *= bytes;
    }
    return layer;
  };
}

// `at` gives the index of (layer, kv, block, token, head, element).
template <typename At>
ReferenceLayout Attention(std::string name, Describe describe, At at,
                          size_t elements = kL * kLayerElements) {
  const auto indexes = [at](size_t layer, size_t block, size_t token) {
    std::vector<size_t> all;
    all.reserve(2 * kH * kD);
    for (size_t i = 0; i < 2 * kH * kD; ++i) {
      all.push_back(at(layer, i / (kH * kD), block, token, i / kD % kH, i % kD));
    }
    return all;
  };
  return {std::move(name), elements, 1, std::move(describe), indexes};
}

// Each unit is `width` consecutive elements, and blocks are `pitch` apart.
ReferenceLayout Rows(std::string name, Describe describe, size_t units, size_t width,
                     size_t pitch) {
  const auto indexes = [=](size_t layer, size_t block, size_t unit) {
    std::vector<size_t> all(width);
    std::iota(all.begin(), all.end(), (layer * kB + block) * pitch + unit * width);
    return all;
  };
  return {std::move(name), kL * kB * pitch, kT / units, std::move(describe), indexes};
}

Describe Packed(const std::vector<Axis>& axes, const Layer& base = {}) {
  return Strided(Dense(axes, 1), kLayerElements, {0}, base);
}

// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define AT(index) [](size_t l, size_t kv, size_t b, size_t t, size_t h, size_t d) { return index; }

std::vector<ReferenceLayout> AttentionLayouts() {
  const Axis kv{kKeyValue, 2};
  const Axis pages{kPage, kB};
  const Axis slots{kSlot, kT};
  const Axis heads{kHead, kH};
  const Axis head{kChannel, kD};
  constexpr size_t kPadded = 2 * kT * kH * (kD + 3) + 5;
  return {
      Attention("kv_outermost", Packed({kv, pages, slots, heads, head}),
                AT(((((l * 2 + kv) * kB + b) * kT + t) * kH + h) * kD + d)),
      Attention("blocks_outermost", Packed({pages, kv, slots, heads, head}),
                AT(((((l * kB + b) * 2 + kv) * kT + t) * kH + h) * kD + d)),
      Attention("heads_before_tokens", Packed({pages, kv, heads, slots, head}),
                AT(((((l * kB + b) * 2 + kv) * kH + h) * kT + t) * kD + d)),
      Attention("heads_before_blocks", Packed({kv, heads, pages, slots, head}),
                AT(((((l * 2 + kv) * kH + h) * kB + b) * kT + t) * kD + d)),
      Attention("kv_fused_in_the_last_axis", Packed({pages, heads, slots, kv, head}),
                AT((((l * kB + b) * kH + h) * kT + t) * 2 * kD + kv * kD + d)),
      Attention("head_split_around_tokens",
                Packed({kv, pages, heads, {kChannel, kD / 4}, slots, {kChannel, 4}}),
                AT((((((l * 2 + kv) * kB + b) * kH + h) * (kD / 4) + d / 4) * kT + t) * 4 + d % 4)),
      Attention("separate_keys_and_values",
                Strided(Dense({pages, slots, heads, head}, 1), kB * kPageElements,
                        {kL * kB * kPageElements, 0}),
                AT((((((1 - kv) * kL + l) * kB + b) * kT + t) * kH + h) * kD + d)),
      Attention("all_layers_inside_each_block",
                Strided({{kPage, kB, kL * 2 * kPageElements},
                         {kKeyValue, 2, kPageElements},
                         {kSlot, kT, kH * kD},
                         {kHead, kH, kD},
                         {kChannel, kD, 1}},
                        2 * kPageElements),
                AT(((((b * kL + l) * 2 + kv) * kT + t) * kH + h) * kD + d)),
      Attention("padded_pages_and_heads",
                Strided({{kChannel, kD, 1},
                         {kHead, kH, kD + 3},
                         {kSlot, kT, kH * (kD + 3)},
                         {kKeyValue, 2, kT * kH * (kD + 3)},
                         {kPage, kB, kPadded}},
                        kB * kPadded, {1}),
                AT(1 + (l * kB + b) * kPadded + ((kv * kT + t) * kH + h) * (kD + 3) + d),
                1 + kL * kB * kPadded),
      Attention("flat_token_pool", Packed({kv, {kSlot, kB * kT}, heads, head}),
                AT((((l * 2 + kv) * kB * kT + b * kT + t) * kH + h) * kD + d)),
      Attention("a_block_spans_pages",
                Packed({{kPage, 4 * kB}, kv, {kSlot, kT / 4}, heads, head}, {.pages_per_block = 4}),
                AT(((((l * 4 * kB + b * 4 + t / 2) * 2 + kv) * 2 + t % 2) * kH + h) * kD + d)),
  };
}

}  // namespace

std::vector<ReferenceLayout> ReferenceLayouts() {
  std::vector<ReferenceLayout> layouts = AttentionLayouts();
  layouts.push_back(
      Rows("mla", Strided(Dense({{kPage, kB}, {kSlot, kT}, {kChannel, 576}}, 1), kB * kT * 576), kT,
           576, kT * 576));
  layouts.push_back(Rows("compressed",
                         Strided(Dense({{kPage, kB}, {kSlot, 2}, {kChannel, 40}}, 1), kB * 80, {0},
                                 {.tokens_per_slot = kT / 2}),
                         2, 40, 80));
  // As packed fp8 MLA and the indexers have, in a page that is padded.
  layouts.push_back(Rows("opaque", Strided({{kPage, kB, 5376}, {kChannel, kT * 656, 1}}, kB * 5376),
                         1, kT * 656, 5376));
  layouts.push_back(Rows("opaque_of_odd_size",
                         Strided({{kPage, kB, 1001}, {kChannel, 999, 1}}, kB * 1001), 1, 999,
                         1001));
  return layouts;
}

}  // namespace kvdepot::test
