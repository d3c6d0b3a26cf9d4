// Scatter and gather. Each back end must match one reference bit for bit, and so each other.

#include "common/limits.h"
#include "tests/kernels/kernel_test.h"

namespace kvdepot::test {
namespace {

using kernels::GatherKv;
using kernels::KvCopy;
using kernels::MlaCopy;
using kernels::ScatterKv;

class KernelsCache : public KernelTest {
 protected:
  // Does to the arena's image what one element's scatter or gather should do.
  static void Move(bool gather, Element wide, std::byte* token, Element cached, std::byte* entry,
                   float scale) {
    if (wide == cached) {
      std::memcpy(gather ? token : entry, gather ? entry : token, BytesOf(wide));
    } else if (gather) {
      Encode(wide, static_cast<float>(Decode(cached, entry)) * scale, token);
    } else {
      Encode(cached, static_cast<float>(Decode(wide, token)) / scale, entry);
    }
  }

  static void Expect(Arena& arena, bool gather, const View<3>& tokens, const View<4>& cache,
                     const Ids& slots, const std::vector<float>& scales) {
    const auto [blocks, block_size, heads, dim] = cache.sizes;
    for (int64_t token = 0; token < std::ssize(slots); ++token) {
      const int64_t slot = slots[token];
      for (int64_t i = 0; i < heads * dim && slot >= 0 && slot < blocks * block_size; ++i) {
        Move(gather, tokens.element, arena.At(tokens, {token, i / dim, i % dim}), cache.element,
             arena.At(cache, {slot / block_size, slot % block_size, i / dim, i % dim}),
             scales.empty() ? 1 : scales[i / dim % scales.size()]);
      }
    }
  }

  // Distinct, with some that are negative or past the end.
  static Ids RandomSlots(Arena& arena, int64_t slot_count, int64_t tokens) {
    Ids slots = Shuffled(slot_count, std::min(slot_count, tokens), arena.random()());
    const std::array<int64_t, 5> skipped = {-1, INT64_MIN, slot_count, int64_t{1} << 32, INT64_MAX};
    for (int64_t& slot : slots) {
      if (arena.Below(8) == 0) slot = skipped.at(arena.Below(skipped.size()));
    }
    return slots;
  }

  static std::vector<float> RandomScales(Arena& arena, Element cached, int64_t heads) {
    std::vector<float> scales(!IsFloat8(cached) ? 0 : arena.Below(2) * (heads - 1) + 1);
    const float reach = arena.Below(4) == 0 ? 140 : 8;  // Sometimes to the ends of float32.
    std::uniform_real_distribution<float> exponent(-reach, std::min(reach, 127.0F));
    for (float& scale : scales) scale = std::exp2(exponent(arena.random()));
    return scales;
  }

  static Element RandomCache(Arena& arena, Element wide) {
    return arena.Below(2) == 0 ? wide : kFloat8Elements.at(arena.Below(2));
  }

  static void ExpectKvCopy(Arena& arena, bool gather, KvCopy copy, const Ids& slots) {
    const std::vector<float> key_scales =
        RandomScales(arena, copy.key_cache.element, copy.keys.sizes[1]);
    const std::vector<float> value_scales =
        RandomScales(arena, copy.key_cache.element, copy.keys.sizes[1]);
    copy.slots = arena.Add(slots);
    copy.key_scales = arena.Add(key_scales);
    copy.value_scales = arena.Add(value_scales);
    arena.Upload();
    ASSERT_OK((gather ? GatherKv : ScatterKv)(copy, executor()));
    Expect(arena, gather, copy.keys, copy.key_cache, slots, key_scales);
    Expect(arena, gather, copy.values, copy.value_cache, slots, value_scales);
    ASSERT_TRUE(arena.Download() == arena.image());
  }

  // Keys and values are slices of a fused QKV tensor, and halves of a (blocks, 2, ...) cache.
  static KvCopy Fused(Arena& arena, Element wide, Element cached, int64_t tokens, int64_t blocks) {
    const View<4> qkv = arena.Add<4>(wide, {tokens, 3, 4, 64}, {0, 1, 2, 3}, false);
    const View<5> cache = arena.Add<5>(cached, {blocks, 2, 16, 4, 64}, {0, 1, 2, 3, 4}, false);
    const auto slice = [&](int64_t i) {
      return View<3>{static_cast<std::byte*>(qkv.data) + i * 256 * BytesOf(wide),
                     wide,
                     {tokens, 4, 64},
                     {768, 64, 1}};
    };
    const auto half = [&](int64_t i) {
      return View<4>{static_cast<std::byte*>(cache.data) + i * 4096 * BytesOf(cached),
                     cached,
                     {blocks, 16, 4, 64},
                     {8192, 256, 64, 1}};
    };
    return {slice(1), slice(2), half(0), half(1)};
  }
};
ON_BOTH_BACK_ENDS(KernelsCache);

TEST_P(KernelsCache, KeysAndValuesOfRandomShapesStridesAndAlignments) {
  Arena arena(backend(), 8 * kMiB, 0);
  for (uint64_t seed = 0; seed < 600; ++seed) {
    SCOPED_TRACE(seed);
    arena.Reset(seed);
    const bool ragged = arena.Below(2) == 0;
    const Element wide = kWideElements.at(arena.Below(3));
    const Element cached = RandomCache(arena, wide);
    const int64_t tokens = arena.Below(20);
    const int64_t heads = arena.Below(5) + 1;
    const int64_t blocks = arena.Below(5) + 1;
    const int64_t block_size = arena.Below(9) + 1;
    const auto add = [&](View<3>& rows, View<4>& cache) {
      const int64_t dim = (arena.Below(9) + 1) << arena.Below(4);
      std::array<size_t, 4> order = {0, 1, 2, 3};
      std::shuffle(order.begin(), order.end() - (ragged ? arena.Below(2) : 1), arena.random());
      rows = arena.Add<3>(wide, {tokens, heads, dim}, {0, 1, 2}, ragged);
      cache = arena.Add<4>(cached, {blocks, block_size, heads, dim}, order, ragged);
    };
    KvCopy copy;
    add(copy.keys, copy.key_cache);
    add(copy.values, copy.value_cache);
    const Ids slots = RandomSlots(arena, blocks * block_size, tokens - arena.Below(tokens / 4 + 1));
    ASSERT_NO_FATAL_FAILURE(ExpectKvCopy(arena, seed % 2 == 1, copy, slots));
  }
}

TEST_P(KernelsCache, SlicesOfFusedTensorsSmallAndLarge) {
  Arena arena(backend(), 32 * kMiB, 0);
  for (const int64_t tokens : {37, 2100}) {  // The GPU tiles these differently.
    for (const Element cached : {Element::kBFloat16, Element::kFloat8E4M3}) {
      for (const bool gather : {false, true}) {
        arena.Reset(tokens);
        const KvCopy copy = Fused(arena, Element::kBFloat16, cached, tokens + 3, 140);
        ExpectKvCopy(arena, gather, copy, RandomSlots(arena, int64_t{140} * 16, tokens));
      }
    }
  }
}

TEST_P(KernelsCache, MlaJoinsALatentAndARotaryPart) {
  Arena arena(backend(), 8 * kMiB, 0);
  for (uint64_t seed = 0; seed < 200; ++seed) {
    SCOPED_TRACE(seed);
    arena.Reset(seed);
    const bool gather = seed % 2 == 1;
    const bool ragged = seed >= 40;
    const Element wide = kWideElements.at(arena.Below(3));
    const int64_t tokens = arena.Below(20);
    const int64_t latent = ragged ? arena.Below(70) : 512;
    const int64_t rotary = ragged ? arena.Below(20) : 64;
    MlaCopy copy{
        arena.Add<2>(wide, {tokens, latent}, {0, 1}, ragged),
        arena.Add<2>(wide, {tokens, rotary}, {0, 1}, ragged),
        arena.Add<3>(RandomCache(arena, wide), {3, 8, latent + rotary}, {0, 1, 2}, ragged)};
    if (seed % 3 == 0 && tokens > 0 && rotary > 0) {  // Both parts are slices of one tensor.
      const View<2> both = arena.Add<2>(wide, {tokens, latent + rotary}, {0, 1}, ragged);
      copy.latent = {both.data, wide, {tokens, latent}, both.strides};
      copy.rotary = {static_cast<std::byte*>(both.data) + latent * both.strides[1] * BytesOf(wide),
                     wide,
                     {tokens, rotary},
                     both.strides};
    }
    const Ids slots = RandomSlots(arena, 24, tokens);
    const std::vector<float> scale = RandomScales(arena, copy.cache.element, 1);
    copy.slots = arena.Add(slots);
    copy.scale = arena.Add(scale);
    arena.Upload();
    ASSERT_OK((gather ? kernels::GatherMla : kernels::ScatterMla)(copy, executor()));

    for (int64_t token = 0; token < tokens; ++token) {
      for (int64_t i = 0; i < latent + rotary && slots[token] >= 0 && slots[token] < 24; ++i) {
        Move(gather, wide,
             i < latent ? arena.At(copy.latent, {token, i})
                        : arena.At(copy.rotary, {token, i - latent}),
             copy.cache.element, arena.At(copy.cache, {slots[token] / 8, slots[token] % 8, i}),
             scale.empty() ? 1 : scale[0]);
      }
    }
    ASSERT_TRUE(arena.Download() == arena.image());
  }
}

TEST_P(KernelsCache, EverySixteenBitValueRoundsAndSaturatesAsDefined) {
  Arena arena(backend(), 8 * kMiB, 0);
  for (const Element wide : {Element::kFloat16, Element::kBFloat16}) {
    // Unlike random scales, these give exact ties, and quotients that only just miss one.
    for (const auto& [cached, scale] : {std::pair(Element::kFloat8E4M3, 1.0F),
                                        {Element::kFloat8E5M2, 1.0F},
                                        {Element::kFloat8E4M3, 7.0F},
                                        {Element::kFloat8E5M2, 3.0F},
                                        {Element::kFloat8E4M3, 0.1F},
                                        {Element::kFloat8E5M2, 0x1.FFFFFEp0F}}) {
      arena.Reset(0);
      const View<3> rows = arena.Add<3>(wide, {256, 1, 256}, {0, 1, 2}, false);
      const View<4> cache = arena.Add<4>(cached, {16, 16, 1, 256}, {0, 1, 2, 3}, false);
      for (int64_t code = 0; code < 65536; ++code)
        std::memcpy(arena.At(rows, {code / 256, 0, code % 256}), &code, 2);
      const Ids slots = Range(0, 256);
      const std::vector<float> one = {scale};
      const KvCopy copy{rows, rows, cache, cache, arena.Add(slots), arena.Add(one), arena.Add(one)};
      arena.Upload();
      for (const bool gather : {false, true}) {
        ASSERT_OK((gather ? GatherKv : ScatterKv)(copy, executor()));
        Expect(arena, gather, rows, cache, slots, one);
        ASSERT_TRUE(arena.Download() == arena.image());
      }
    }
  }
}

// Rows of odd length move byte by byte, so this is also more than 2^31 words.
TEST_P(KernelsCache, AddressesReachBeyondFourGibibytes) {
  constexpr int64_t kTokens = 33'000;
  constexpr int64_t kDim = 65'537;
  constexpr int64_t kPitch = 140'001;
  constexpr Element kByte = Element::kFloat8E5M2;
  static_assert(kTokens * kDim > INT32_MAX && (kTokens - 1) * kPitch > int64_t{1} << 32);
  const auto memory = Must(harness::WorkerMemory::Create(backend(), kTokens * kPitch));
  Arena arena(backend(), 8 * kMiB, 0);
  // Each token is the one before it, shifted by a byte.
  const View<3> rows{
      arena.Add<1>(kByte, {kTokens + kDim}, {0}, false).data, kByte, {kTokens, 1, kDim}, {1, 0, 1}};
  const View<4> cache{
      memory->bytes().data(), kByte, {kTokens / 8, 8, 1, kDim}, {8 * kPitch, kPitch, 0, 1}};
  const View<3> no_rows{nullptr, kByte, {kTokens, 1, 0}};
  const View<4> no_cache{nullptr, kByte, {kTokens / 8, 8, 1, 0}};
  const View<3> back = arena.Add<3>(kByte, {1, 1, kDim}, {0, 1, 2}, false);
  const std::span<const int64_t> slots = arena.Add(Range(0, kTokens));
  arena.Upload();
  ASSERT_OK(ScatterKv({rows, no_rows, cache, no_cache, slots}, executor()));

  Bytes row(kDim);
  for (const int64_t token : {int64_t{0}, int64_t{32'766}, int64_t{32'768}, kTokens - 1}) {
    Must(memory->Read(token * kPitch, row));
    EXPECT_EQ(std::memcmp(row.data(), arena.At(rows, {token, 0, 0}), kDim), 0) << token;
  }
  ASSERT_OK(GatherKv({back, no_rows, cache, no_cache, slots.last(1)}, executor()));
  std::ranges::copy(row, arena.At(back, {0, 0, 0}));
  EXPECT_TRUE(arena.Download() == arena.image());
}

TEST_P(KernelsCache, BadArgumentsAreRefusedByNameAndWriteNothing) {
  Arena arena(backend(), 8 * kMiB, 0);
  KvCopy good = Fused(arena, Element::kFloat16, Element::kFloat16, 8, 2);
  good.slots = arena.Add(Range(0, 8));
  const std::span<const float> scales = arena.Add(std::vector<float>{1, 2, 3});
  const auto to_float8 = [](KvCopy& copy) {
    copy.key_cache.element = copy.value_cache.element = Element::kFloat8E4M3;
  };
  const std::vector<std::pair<std::string, std::function<void(KvCopy&)>>> cases = {
      {"values is bfloat16, but must be float16",
       [](auto& c) { c.values.element = Element::kBFloat16; }},
      {"key_cache is float32", [](auto& c) { c.key_cache.element = Element::kFloat32; }},
      {"value_cache is float8_e5m2", [](auto& c) { c.value_cache.element = Element::kFloat8E5M2; }},
      {"key_cache has the sizes [2, 16, 4, 32]", [](auto& c) { c.key_cache.sizes[3] = 32; }},
      {"value_cache has the sizes [1, 16", [](auto& c) { c.value_cache.sizes[0] = 1; }},
      {"values has the sizes [8, 2, 64]", [](auto& c) { c.values.sizes[1] = 2; }},
      {"8 slots, but values has 7 tokens", [](auto& c) { c.values.sizes[0] = 7; }},
      {"negative or overflow", [](auto& c) { c.keys.strides[0] = -768; }},
      {"negative or overflow", [](auto& c) { c.key_cache.strides[0] = INT64_MAX; }},
      {"keys is null", [](auto& c) { c.keys.data = nullptr; }},
      {"not aligned", [](auto& c) { c.keys.data = static_cast<char*>(c.keys.data) + 1; }},
      {"value_cache is written", [](auto& c) { c.value_cache.strides[1] = 0; }},
      {"key_scales is given", [&](auto& c) { c.key_scales = scales.first(1); }},
      {"key_scales has 0 values", to_float8},
      {"value_scales has 3 values",
       [&](auto& c) {
         to_float8(c);
         c.key_scales = scales.first(1);
         c.value_scales = scales;
       }},
  };
  arena.Upload();
  for (const auto& [text, spoil] : cases) {
    KvCopy copy = good;
    spoil(copy);
    EXPECT_THAT(ScatterKv(copy, executor()), FailsWith(StatusCode::kInvalidArgument, text));
  }
  const View<2> part{good.keys.data, Element::kFloat16, {8, 64}, {768, 1}};
  const View<3> narrow{good.key_cache.data, Element::kFloat16, {2, 16, 100}, {8192, 256, 1}};
  EXPECT_THAT(ScatterMla({part, part, narrow, good.slots}, executor()),
              FailsWith(StatusCode::kInvalidArgument, "must have [2, 16, 128]"));
  EXPECT_TRUE(arena.Download() == arena.image());
}

}  // namespace
}  // namespace kvdepot::test
