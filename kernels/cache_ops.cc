// Checks the library's scatters and gathers, and lowers them to a PagedCopy.

#include <absl/container/inlined_vector.h>

#include "kernels/launch.h"
#include "kernels/paged_copy_cpu.h"
#include "kernels/view_checks.h"

namespace kvdepot::kernels {
namespace {

using Strips = absl::InlinedVector<Strip, 2>;

// Keys, values, or one of MLA's parts, with its place in the cache.
struct Half {
  const char* tokens_name;
  const char* cache_name;
  const char* scales_name;
  View<3> tokens;
  View<4> cache;
  std::span<const float> scales;
};

bool Quantises(const Half& half) { return half.tokens.element != half.cache.element; }

// `model` decides what the two halves must have in common.
absl::Status Check(Direction direction, const Half& half, const Half& model, size_t slots) {
  const auto [tokens, heads, dim] = half.tokens.sizes;
  const auto [blocks, block_size, cache_heads, cache_dim] = model.cache.sizes;
  const bool is_float8_cache = IsFloat8(model.cache.element) && !IsFloat8(model.tokens.element);
  KVD_RETURN_IF_ERROR(CheckView(half.tokens_name, half.tokens, model.tokens.element,
                                {tokens, model.tokens.sizes[1], dim}));
  KVD_RETURN_IF_ERROR(CheckView(half.cache_name, half.cache,
                                is_float8_cache ? model.cache.element : model.tokens.element,
                                {blocks, block_size, heads, dim}));
  KVD_RETURN_IF_ERROR(direction == Direction::kScatter
                          ? CheckWritable(half.cache_name, half.cache)
                          : CheckWritable(half.tokens_name, half.tokens));
  if (std::cmp_greater(slots, tokens)) {
    return InvalidArgument("there are {} slots, but {} has {} tokens", slots, half.tokens_name,
                           tokens);
  }
  if (blocks * block_size > INT32_MAX || heads * dim > INT32_MAX / 8) {
    return InvalidArgument("{} has more than 2^31 slots, or 2^28 elements a slot", half.cache_name);
  }
  if (!is_float8_cache && !half.scales.empty()) {
    return InvalidArgument("{} is given, but nothing is converted to FP8", half.scales_name);
  }
  if (is_float8_cache && half.scales.size() != 1 && std::cmp_not_equal(half.scales.size(), heads)) {
    return InvalidArgument("{} has {} values; an FP8 cache needs one, or one for each of {} heads",
                           half.scales_name, half.scales.size(), heads);
  }
  return absl::OkStatus();
}

void Lower(const Half& half, const std::byte* packed, Strips& strips) {
  const auto [tokens, heads, dim] = half.tokens.sizes;
  const int64_t token_stride = ByteStride(half.tokens, 0);
  const int64_t block_size = half.cache.sizes[1];
  Strip strip{.paged = static_cast<std::byte*>(half.cache.data),
              .packed_offset = static_cast<std::byte*>(half.tokens.data) - packed,
              .paged_strides = {ByteStride(half.cache, 0), ByteStride(half.cache, 1),
                                ByteStride(half.cache, 2)},
              .packed_strides = {block_size < tokens ? block_size * token_stride : 0, token_stride,
                                 ByteStride(half.tokens, 1)},
              .runs = static_cast<uint32_t>(heads),
              .run_bytes = static_cast<uint32_t>(dim * BytesOf(half.cache.element)),
              .scales = half.scales.data(),
              .scale_stride = half.scales.size() > 1 ? 1U : 0U};
  if (dim == 1 || (half.tokens.strides[2] == 1 && half.cache.strides[3] == 1)) {
    const bool heads_touch = half.tokens.strides[1] == dim && half.cache.strides[2] == dim;
    if (heads_touch && strip.scale_stride == 0) {
      strip.run_bytes *= std::exchange(strip.runs, 1);
      strip.paged_strides.run = strip.packed_strides.run = 0;
    }
    strips.push_back(strip);
    return;
  }
  // A head's elements are apart, so each head is a strip, and each element a run.
  for (int64_t head = 0; head < heads; ++head) {
    Strip& own = strips.emplace_back(strip);
    own.paged += head * std::exchange(own.paged_strides.run, ByteStride(half.cache, 3));
    own.packed_offset += head * std::exchange(own.packed_strides.run, ByteStride(half.tokens, 2));
    own.scales += head * std::exchange(own.scale_stride, 0);
    own.runs = static_cast<uint32_t>(dim);
    own.run_bytes = static_cast<uint32_t>(BytesOf(half.cache.element));
  }
}

// Whether each of the second strip's runs follows one of the first's, on both sides. That is so
// when MLA's two parts are slices of one tensor. Requires that nothing is converted.
bool Continues(const Strip& first, const Strip& second) {
  return second.paged == first.paged + first.run_bytes &&
         second.packed_offset == first.packed_offset + first.run_bytes &&
         std::tie(second.runs, second.paged_strides, second.packed_strides) ==
             std::tie(first.runs, first.paged_strides, first.packed_strides);
}

absl::Status Copy(Direction direction, const std::array<Half, 2>& halves,
                  std::span<const int64_t> slots, Executor executor) {
  const Half& model = halves.front();
  for (const Half& half : halves) KVD_RETURN_IF_ERROR(Check(direction, half, model, slots.size()));

  auto* const packed = static_cast<std::byte*>(halves[IsEmpty(model.tokens) ? 1 : 0].tokens.data);
  Strips strips;
  for (const Half& half : halves) {
    if (!slots.empty() && !IsEmpty(half.cache)) Lower(half, packed, strips);
  }
  if (strips.empty()) return absl::OkStatus();
  if (strips.size() == 2 && !Quantises(model) && Continues(strips.front(), strips.back())) {
    strips.front().run_bytes += strips.back().run_bytes;
    strips.pop_back();
  }

  const auto block_size = static_cast<uint32_t>(model.cache.sizes[1]);
  PagedCopy copy{.strips = strips,
                 .rows = {.slots = slots.data(),
                          .count = static_cast<uint32_t>(slots.size()),
                          .slot_count = static_cast<uint32_t>(model.cache.sizes[0] * block_size),
                          .slots_per_page = Divisor(block_size),
                          .rows_per_chunk = Divisor(INT32_MAX)},
                 .packed = packed};
  if (Quantises(model)) copy.quantisation = {model.cache.element, model.tokens.element};
  if (const auto stream = executor.stream()) return Enqueue(direction, copy, *stream);
  RunPagedCopy(direction, copy);
  return absl::OkStatus();
}

absl::Status Copy(Direction direction, const KvCopy& copy, Executor executor) {
  return Copy(direction,
              {{{"keys", "key_cache", "key_scales", copy.keys, copy.key_cache, copy.key_scales},
                {"values", "value_cache", "value_scales", copy.values, copy.value_cache,
                 copy.value_scales}}},
              copy.slots, executor);
}

// One of MLA's parts is one head, at `offset` in each entry.
Half HalfOf(const char* name, const View<2>& part, const MlaCopy& copy, int64_t offset) {
  const auto& [data, element, sizes, strides] = copy.cache;
  return {name,
          "cache",
          "scale",
          {part.data,
           part.element,
           {part.sizes[0], 1, part.sizes[1]},
           {part.strides[0], 0, part.strides[1]}},
          {static_cast<std::byte*>(data) + offset * strides[2] * BytesOf(element),
           element,
           {sizes[0], sizes[1], 1, part.sizes[1]},
           {strides[0], strides[1], 0, strides[2]}},
          copy.scale};
}

absl::Status Copy(Direction direction, const MlaCopy& copy, Executor executor) {
  KVD_RETURN_IF_ERROR(CheckView("latent", copy.latent, copy.latent.element, copy.latent.sizes));
  KVD_RETURN_IF_ERROR(CheckView("rotary", copy.rotary, copy.latent.element, copy.rotary.sizes));
  const int64_t latent_dim = copy.latent.sizes[1];
  KVD_RETURN_IF_ERROR(
      CheckView("cache", copy.cache, copy.cache.element,
                {copy.cache.sizes[0], copy.cache.sizes[1], latent_dim + copy.rotary.sizes[1]}));
  return Copy(
      direction,
      {HalfOf("latent", copy.latent, copy, 0), HalfOf("rotary", copy.rotary, copy, latent_dim)},
      copy.slots, executor);
}

}  // namespace

absl::Status ScatterKv(const KvCopy& copy, Executor executor) {
  return Copy(Direction::kScatter, copy, executor);
}

absl::Status GatherKv(const KvCopy& copy, Executor executor) {
  return Copy(Direction::kGather, copy, executor);
}

absl::Status ScatterMla(const MlaCopy& copy, Executor executor) {
  return Copy(Direction::kScatter, copy, executor);
}

absl::Status GatherMla(const MlaCopy& copy, Executor executor) {
  return Copy(Direction::kGather, copy, executor);
}

}  // namespace kvdepot::kernels
