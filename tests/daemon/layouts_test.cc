// Round trips of every reference layout, between every two forms of address.

#include "client/harness/attach.h"
#include "tests/support/daemon_test.h"
#include "tests/support/plausible_kv.h"
#include "tests/support/reference_layouts.h"

namespace kvdepot::test {
namespace {

using Bytes = std::vector<std::byte>;

constexpr size_t kBlocks = ReferenceLayout::kBlocks;
constexpr size_t kBlockTokens = ReferenceLayout::kTokensPerBlock;
constexpr size_t kUsedBlocks = 6;
constexpr size_t kTokens = kUsedBlocks * kBlockTokens;

enum class Form { kBlocks, kWholeBlockSlots, kScatteredSlots, kScatteredSlotsInABuffer };
constexpr std::array kForms = {Form::kBlocks, Form::kWholeBlockSlots, Form::kScatteredSlots,
                               Form::kScatteredSlotsInABuffer};

// One engine with a reference layout.
class Engine {
 public:
  Engine(Backend backend, const ReferenceLayout& reference, uint32_t element_bytes,
         uint32_t blocks_per_chunk, const std::string& socket, const std::string& dtype = "any")
      : reference_(reference),
        plausible_(dtype == "bfloat16"),
        element_bytes_(element_bytes),
        memory_(Must(harness::WorkerMemory::Create(backend, reference.elements * element_bytes))),
        buffer_(Must(harness::WorkerMemory::Create(backend, kTokens * sizeof(int64_t)))) {
    Layout layout{.engine_groups = {{{0, 1, 2}, kBlockTokens}}};
    for (size_t i = 0; i < ReferenceLayout::kLayers; ++i) {
      Layer& layer =
          layout.layers.emplace_back(reference.describe(i, memory_->bytes().data(), element_bytes));
      layer.name = std::to_string(i);
      layer.dtype = {dtype, element_bytes};
    }
    ClientOptions options{.name_space = {reference.name, "1"},
                          .chunk_tokens = static_cast<uint32_t>(blocks_per_chunk * kBlockTokens),
                          .layout = layout,
                          .slot_buffers = {{Buffer(), kTokens}}};
    memory_->AddTo(options);
    buffer_->AddTo(options);
    client_ = Must(harness::Attach(options, socket));
  }

  void ExpectRoundTrip(Form store_form, Form load_form, uint64_t seed) {
    const std::vector<Key> keys = PromptKeys(seed, kTokens / client_->chunk_tokens());
    const Bytes source = Randomise(seed);
    const Ids from = Place(store_form, seed);
    const Outcome stored =
        client_->Store({.keys = keys, .addresses = {AddressesOf(store_form, from)}}).Wait();
    ASSERT_OK(stored.status);
    ASSERT_EQ(stored.stored_objects, keys.size());

    Bytes expected = Randomise(~seed);
    Ids to = Place(load_form, ~seed);
    const size_t unit = reference_.tokens_per_unit;
    std::fill_n(to.begin() + kBlockTokens, load_form < Form::kScatteredSlots ? kBlockTokens : unit,
                -1);
    ASSERT_OK(
        client_->Load({.keys = keys, .addresses = {AddressesOf(load_form, to)}}).Wait().status);

    size_t moved = 0;
    for (size_t token = 0; token < kTokens; token += unit) {
      const std::vector<size_t> sources = IndexesOf(from[token]);
      moved += sources.size() * element_bytes_;
      if (to[token] < 0) continue;
      const std::vector<size_t> targets = IndexesOf(to[token]);
      for (size_t i = 0; i < sources.size(); ++i) {
        std::copy_n(&source[sources[i] * element_bytes_], element_bytes_,
                    &expected[targets[i] * element_bytes_]);
      }
    }
    Bytes actual(expected.size());
    Must(memory_->Read(0, actual));
    EXPECT_TRUE(actual == expected);
    EXPECT_EQ(stored.bytes, moved) << "padding is not stored";
  }

 private:
  const int64_t* Buffer() const {
    return reinterpret_cast<const int64_t*>(buffer_->bytes().data());
  }

  Bytes Randomise(uint64_t seed) {
    Bytes bytes(memory_->bytes().size());
    harness::FillWithNoise(bytes, seed);
    if (plausible_) bytes = PlausibleKv(bytes.size(), seed);
    Must(memory_->Write(0, bytes));
    return bytes;
  }

  // A slot for each token.
  Ids Place(Form form, uint64_t seed) const {
    const auto run = static_cast<int64_t>(
        form < Form::kScatteredSlots ? kBlockTokens : reference_.tokens_per_unit);
    Ids slots;
    for (const int64_t place : Shuffled(kBlocks * kBlockTokens / run, kTokens / run, seed)) {
      for (int64_t i = 0; i < run; ++i) slots.push_back(place * run + i);
    }
    return slots;
  }

  Addresses AddressesOf(Form form, const Ids& slots) {
    if (form == Form::kScatteredSlotsInABuffer) {
      Must(buffer_->Write(0, std::as_bytes(std::span(slots))));
      return SlotBuffer{Buffer()};
    }
    if (form != Form::kBlocks) return Slots{slots};
    blocks_.clear();
    for (size_t i = 0; i < kTokens; i += kBlockTokens) {
      blocks_.push_back(slots[i] < 0 ? -1 : slots[i] / int64_t{kBlockTokens});
    }
    return Blocks{blocks_};
  }

  std::vector<size_t> IndexesOf(size_t slot) const {
    std::vector<size_t> all;
    for (size_t layer = 0; layer < ReferenceLayout::kLayers; ++layer) {
      std::ranges::copy(reference_.indexes(layer, slot / kBlockTokens,
                                           slot % kBlockTokens / reference_.tokens_per_unit),
                        std::back_inserter(all));
    }
    return all;
  }

  const ReferenceLayout& reference_;
  const bool plausible_;
  const uint32_t element_bytes_;
  const std::unique_ptr<harness::WorkerMemory> memory_;
  const std::unique_ptr<harness::WorkerMemory> buffer_;
  std::unique_ptr<Client> client_;
  Ids blocks_;
};

class LayoutRoundTrip : public DaemonTest {};
ON_EVERY_PATH(LayoutRoundTrip);

TEST_P(LayoutRoundTrip, EveryLayoutMatchesItsReference) {
  StartDaemon();
  uint64_t seed = 0;
  for (const ReferenceLayout& reference : ReferenceLayouts()) {
    for (const auto& [element_bytes, blocks_per_chunk] : {std::pair(1, 2), {2, 1}, {4, 3}}) {
      Engine engine(backend(), reference, element_bytes, blocks_per_chunk, socket());
      for (const Form store_form : kForms) {
        for (const Form load_form : kForms) {
          SCOPED_TRACE(fmt::format("{}, {}-byte elements, form {} to form {}", reference.name,
                                   element_bytes, static_cast<int>(store_form),
                                   static_cast<int>(load_form)));
          engine.ExpectRoundTrip(store_form, load_form, ++seed);
        }
      }
    }
  }
}

TEST_P(LayoutRoundTrip, AlsoThroughTheCodecAndTheGpuCache) {
  // The cache holds only part of a prompt.
  StartDaemon("16MiB", "transfer.codec: lossless\ngpu_pool.cache_size: 16KiB");
  uint64_t seed = 0;
  for (const ReferenceLayout& reference : ReferenceLayouts()) {
    Engine engine(backend(), reference, 2, 2, socket(), "bfloat16");
    for (const Form store_form : {Form::kBlocks, Form::kScatteredSlots}) {
      for (const Form load_form : kForms) {
        SCOPED_TRACE(fmt::format("{}, form {} to form {}", reference.name,
                                 static_cast<int>(store_form), static_cast<int>(load_form)));
        engine.ExpectRoundTrip(store_form, load_form, ++seed);
      }
    }
  }
  EXPECT_LT(Status().host_pool().used_bytes(), Status().counters().stored_bytes() * 95 / 100);
}

// The copy engine takes a row of all layers at once if they are evenly spaced.
TEST_P(LayoutRoundTrip, ManyEvenlySpacedLayersAreExactByBlockAndBySlot) {
  StartDaemon("64MiB");
  for (const uint32_t heads : {1, 8}) {
    Worker worker = NewWorker({.layers = 9, .heads = heads}, 16,
                              [](ClientOptions& options) { options.chunk_tokens = 32; });
    const std::vector<Key> keys = PromptKeys(heads, 7, 32);
    const Ids from = Shuffled(16, 14, 1);
    Must(worker.Fill(keys, from));
    ASSERT_OK(worker.client().Store({.keys = keys, .addresses = {Blocks{from}}}).Wait().status);
    for (Ids to : {worker.kv().SlotsOf(Shuffled(16, 14, 2)), Shuffled(256, 224, 3)}) {
      std::fill_n(to.begin() + 48, 16, -1);
      Must(worker.kv().Poison());
      ASSERT_OK(worker.client().Load({.keys = keys, .addresses = {Slots{to}}}).Wait().status);
      EXPECT_OK(worker.kv().Verify(keys, to));
    }
  }
}

}  // namespace
}  // namespace kvdepot::test
