// Engines of different tensor-parallel sizes that share objects, each of which is one head.

#include "client/harness/attach.h"
#include "tests/support/lower_tier_test.h"

namespace kvdepot::test {
namespace {

using enum absl::StatusCode;

constexpr size_t kPages = 12;
constexpr size_t kSlots = 16;
constexpr size_t kChannels = 64;  // Bytes of one head and token.
constexpr std::byte kPoison{0xA5};

struct HeadModel {
  std::vector<uint32_t> heads;  // Of each layer.
  bool head_major = false;
};

// The reference: a function of the unsplit model's coordinates.
std::byte KvAt(const Key& key, size_t layer, size_t head, size_t token, size_t channel) {
  const size_t place = ((layer * 64 + head) * kSlots + token) * kChannels + channel;
  return static_cast<std::byte>((place + 1) * 0x9E3779B97F4A7C15 >> 56 ^ key.at(place % 16));
}

// One rank, which has its share of the heads, or one of them if there are fewer heads than ranks.
class HeadRank {
 public:
  HeadRank(Backend backend, const HeadModel& model, uint32_t rank, uint32_t ranks) : model_(model) {
    size_t bytes = 0;
    for (const uint32_t total : model.heads) {
      parts_.push_back({rank * total / ranks, std::max(total / ranks, 1U), bytes});
      bytes += parts_.back().count * kPages * kSlots * kChannels;
    }
    memory_ = Must(harness::WorkerMemory::Create(backend, bytes));
    Layout layout;
    for (size_t layer = 0; layer < parts_.size(); ++layer) {
      const Tensor tensor{&memory_->bytes()[parts_[layer].offset],
                          {{AxisRole::kPage, kPages, OffsetOf(layer, 1, 0, 0)},
                           {AxisRole::kHead, parts_[layer].count, OffsetOf(layer, 0, 1, 0)},
                           {AxisRole::kSlot, kSlots, OffsetOf(layer, 0, 0, 1)},
                           {AxisRole::kChannel, kChannels / 2, 2}}};
      layout.layers.push_back({.name = std::to_string(layer),
                               .dtype = {"float16", 2},
                               .tensors = {tensor},
                               .heads = Heads{parts_[layer].first, model.heads[layer]}});
    }
    options_ = {.name_space = {fmt::format("heads {}", model.heads[0]), "1"},
                .instance = fmt::format("tp {}", ranks),
                .rank = rank,
                .layout = layout,
                .instance_ranks = ranks};
    memory_->AddTo(options_);
  }

  const ClientOptions& options() const { return options_; }
  void Attach(const std::string& socket) { client_ = Must(harness::Attach(options_, socket)); }
  Hit Lookup(std::span<const Key> keys) { return client_->Lookup(keys).get(); }

  Outcome Store(std::span<const Key> keys) {
    const Ids blocks = Shuffled(kPages, keys.size(), options_.rank);
    Must(memory_->Write(0, ImageOf(keys, blocks)));
    return client_->Store({.keys = keys, .addresses = {Blocks{blocks}}}).Wait();
  }

  void ExpectExactLoad(std::span<const Key> keys, uint64_t lease, bool by_layer) {
    const Ids blocks = Shuffled(kPages, keys.size(), 100 + options_.rank);
    Must(memory_->Set(static_cast<uint8_t>(kPoison)));
    const LoadRequest load{
        .keys = keys, .addresses = {Blocks{blocks}}, .lease = lease, .by_layer = by_layer};
    EXPECT_OK(client_->Load(load).Wait().status);
    std::vector<std::byte> found(memory_->bytes().size());
    Must(memory_->Read(0, found));
    EXPECT_TRUE(found == ImageOf(keys, blocks)) << options_.instance << ", rank " << options_.rank;
  }

 private:
  struct Part {
    uint32_t first;
    uint32_t count;
    size_t offset;
  };

  size_t OffsetOf(size_t layer, size_t block, size_t head, size_t token) const {
    const size_t heads = parts_[layer].count;
    const size_t in_block = model_.head_major ? head * kSlots + token : token * heads + head;
    return (block * heads * kSlots + in_block) * kChannels;
  }

  std::vector<std::byte> ImageOf(std::span<const Key> keys, const Ids& blocks) const {
    std::vector<std::byte> image(memory_->bytes().size(), kPoison);
    for (size_t layer = 0; layer < parts_.size(); ++layer) {
      const auto [first, count, offset] = parts_[layer];
      for (size_t row = 0; row < keys.size() * count * kSlots; ++row) {
        const size_t chunk = row / kSlots / count;
        const size_t head = row / kSlots % count;
        const size_t token = row % kSlots;
        for (size_t channel = 0; channel < kChannels; ++channel) {
          image[offset + OffsetOf(layer, blocks[chunk], head, token) + channel] =
              KvAt(keys[chunk], layer, first + head, token, channel);
        }
      }
    }
    return image;
  }

  const HeadModel model_;
  std::vector<Part> parts_;
  std::unique_ptr<harness::WorkerMemory> memory_;
  ClientOptions options_;
  std::unique_ptr<Client> client_;
};

using SplitEngine = std::vector<std::unique_ptr<HeadRank>>;

class LayoutHeads : public LowerTierTest {
 protected:
  SplitEngine NewEngine(const HeadModel& model, uint32_t ranks) {
    SplitEngine engine;
    for (uint32_t rank = 0; rank < ranks; ++rank) {
      engine.emplace_back(std::make_unique<HeadRank>(backend(), model, rank, ranks))
          ->Attach(socket());
    }
    return engine;
  }

  // Each size stores the prompt of that number. Returns the bytes that it has added.
  uint64_t StoreAt(const HeadModel& model, uint32_t ranks) {
    uint64_t bytes = 0;
    for (const auto& rank : NewEngine(model, ranks))
      bytes += rank->Store(PromptKeys(ranks, 5)).bytes;
    return bytes;
  }

  void ExpectAllToHit(const HeadModel& model, uint32_t ranks, uint32_t disk_chunks) {
    const SplitEngine engine = NewEngine(model, ranks);
    for (const uint32_t storer : kSizes) {
      const std::vector<Key> keys = PromptKeys(storer, 5);
      const Hit hit = engine[0]->Lookup(keys);
      ASSERT_EQ(hit.chunks, 5) << "TP " << ranks << " from TP " << storer;
      EXPECT_EQ(hit.disk_chunks, disk_chunks);
      for (const auto& rank : engine) rank->ExpectExactLoad(keys, hit.lease, storer == 2);
    }
  }

  static constexpr std::array kSizes = {1U, 2U, 4U, 8U};
  // Heads that are always split; replicated from TP 4 on; MLA; and layers that differ.
  const std::vector<HeadModel> models_ = {{{8, 8, 8}}, {{2, 2}}, {{1, 1}}, {{16, 4, 16, 1}}};
};
ON_EVERY_PATH(LayoutHeads);

TEST_P(LayoutHeads, EverySizeLoadsWhatEveryOtherStoredAndOneCopyIsKept) {
  StartDaemon();
  for (HeadModel model : models_) {
    uint64_t unsplit_bytes = 0;
    for (const uint32_t heads : model.heads) unsplit_bytes += heads * 5 * kSlots * kChannels;
    for (const uint32_t ranks : kSizes) EXPECT_EQ(StoreAt(model, ranks), unsplit_bytes);
    for (const bool head_major : {false, true}) {
      model.head_major = head_major;
      for (const uint32_t ranks : kSizes) ExpectAllToHit(model, ranks, /*disk_chunks=*/0);
    }
  }
}

TEST_P(LayoutHeads, TheyAlsoShareThroughTheDisk) {
  StartWithTier();
  for (const HeadModel& model : models_) {
    for (const uint32_t ranks : kSizes) StoreAt(model, ranks);
  }
  for (const uint32_t ranks : kSizes) {
    Restart();
    for (const HeadModel& model : models_) ExpectAllToHit(model, ranks, /*disk_chunks=*/5);
  }
}

TEST_P(LayoutHeads, AHitNeedsEveryHeadOfTheSameTotal) {
  StartDaemon();
  const std::vector<Key> keys = PromptKeys(1, 5);
  const SplitEngine four = NewEngine(models_[0], 4);
  for (const int rank : {0, 1, 3}) four[rank]->Store(keys);
  four[2]->Store(std::span(keys).first(2));
  EXPECT_EQ(NewEngine(models_[0], 2)[0]->Lookup(keys).chunks, 2);

  const HeadRank other(backend(), {{4, 4, 4}}, 0, 1);
  ClientOptions options = other.options();
  options.name_space = four[0]->options().name_space;
  EXPECT_EQ(Must(harness::Attach(options, socket()))->Lookup(keys).get().chunks, 0);
}

TEST_P(LayoutHeads, ADescriptionThatCouldMixHeadsUpIsRefused) {
  StartDaemon();
  const HeadRank rank(backend(), models_[0], 1, 2);
  const auto expect_refusal = [&](const char* message, const Worker::Edit& edit) {
    ClientOptions options = rank.options();
    edit(options);
    EXPECT_THAT(harness::Attach(options, socket()).status(), FailsWith(kInvalidArgument, message));
  };
  const auto layer = [](auto& options) -> Layer& { return options.layout.value().layers[1]; };
  expect_refusal("layers[1] does not say which heads", [&](auto& it) { layer(it).heads.reset(); });
  expect_refusal("4 from head 5 on", [&](auto& it) { layer(it).heads = Heads{5, 8}; });
  expect_refusal("heads and replica_of", [&](auto& it) { layer(it).replica_of = 0; });
  expect_refusal("overlap", [&](auto& it) { layer(it).tensors[0].axes[1].stride = 0; });
  expect_refusal("both set", [](auto& it) { it.name_space.ranks = 2; });
  expect_refusal("instance_ranks is 2", [](auto& it) { it.rank = 2; });
}

}  // namespace
}  // namespace kvdepot::test
