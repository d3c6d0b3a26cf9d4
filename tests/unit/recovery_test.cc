// A host pool that is opened again, without a daemon.

#include <fcntl.h>
#include <sys/uio.h>

#include <random>

#include "client/harness/memory_folder.h"
#include "server/memory/host_pool.h"
#include "tests/support/checks.h"

namespace kvdepot::test {
namespace {

using memory::Allocation;
using memory::Catalog;
using memory::Extent;
using memory::HostPool;

class FaultsRecovery : public testing::Test {
 protected:
  // Leaves the records as they are, as a daemon's death does.
  void Reopen(uint64_t bytes = 4 * kMiB) {
    TearDown();
    pool_ =
        Must(HostPool::Create({.bytes = bytes, .segment_bytes = 2 * kMiB, .path = folder_.path()}));
    ASSERT_TRUE(Eventually([&] { return pool_->GetReport().ready_bytes == bytes; }));
    for (const Catalog::Id id : pool_->TakeRecovered()) {
      const Catalog::Record record = pool_->catalog()->Read(id);
      held_.emplace(record.label, pool_->allocator().Adopt(id, record.places));
    }
  }
  void TearDown() override {
    if (pool_) pool_->catalog()->Freeze();
    held_.clear();
    pool_.reset();
  }

  // Null if there is no room.
  Allocation* Allocate(const std::string& name, size_t bytes, char filling) {
    std::optional<Allocation> room = pool_->allocator().Allocate(bytes, 0, /*use_any_hole=*/true);
    if (!room) return nullptr;
    room->ForEachExtent(0, bytes, [&](Extent part) { memset(part.data(), filling, part.size()); });
    return &held_.emplace(name, *std::move(room)).first->second;
  }

  std::map<std::string, std::string> Contents() const {
    std::map<std::string, std::string> contents;
    for (const auto& [name, allocation] : held_) {
      allocation.ForEachExtent(0, allocation.size(), [&, &text = contents[name]](Extent part) {
        text.append(reinterpret_cast<const char*>(part.data()), part.size());
      });
    }
    return contents;
  }

  harness::MemoryFolder folder_;
  std::unique_ptr<HostPool> pool_;
  std::map<std::string, Allocation> held_;
};

TEST_F(FaultsRecovery, ExactlyWhatWasLabelledComesBackHoweverItWasSplit) {
  std::mt19937 random(1);
  std::map<std::string, std::string> expected;
  size_t split = 0;
  for (int life = 0; life < 10; ++life) {
    Reopen();
    ASSERT_TRUE(Contents() == expected) << life;
    for (int step = 0; step < 400; ++step) {
      const std::string name = std::string(random() % 200, '.') + std::to_string(random());
      const size_t bytes = 256 << (random() % 10);
      const auto filling = static_cast<char>(random());
      if (Allocation* const room = Allocate(name, bytes, filling)) {
        split += room->contiguous_start() == nullptr ? 1 : 0;
        if (random() % 8 != 0 && room->Label(name)) expected[name].assign(bytes, filling);
      } else {
        const auto victim = std::next(held_.begin(), random() % held_.size());
        expected.erase(victim->first);
        held_.erase(victim);
      }
    }
  }
  EXPECT_GT(split, 100);
  held_.clear();
  EXPECT_EQ(pool_->GetReport().used_bytes, 0);
}

// A pipe holds on to physical pages as a DMA does, so it shows what such a DMA would write to.
TEST_F(FaultsRecovery, MemoryThatACopyWasWritingIsNoPartOfTheNextPool) {
  constexpr size_t kBytes = 4096;
  Reopen(2 * kMiB);
  ASSERT_TRUE(Allocate("neighbour", 256, 'n')->Label("neighbour"));
  const iovec target{Allocate("in flight", kBytes, 'o')->contiguous_start(), kBytes};
  std::array<int, 2> ends{};
  ASSERT_EQ(pipe(ends.data()), 0);
  const UniqueFd reader(ends[0]);
  const UniqueFd writer(ends[1]);
  ASSERT_EQ(vmsplice(writer.get(), &target, 1, 0), kBytes);

  Reopen(2 * kMiB);
  ASSERT_NE(Allocate("all the rest", 2 * kMiB - 256, 'x'), nullptr);
  std::string old_memory(kBytes, 0);
  ASSERT_EQ(read(reader.get(), old_memory.data(), kBytes), kBytes);
  EXPECT_EQ(old_memory, std::string(kBytes, 'o'));
  EXPECT_EQ(Contents()["neighbour"], std::string(256, 'n'));
}

TEST_F(FaultsRecovery, KeptSegmentsArePinnedToo) {
  Reopen();
  ASSERT_TRUE(Allocate("kept", 256, 'k')->Label("kept"));
  Reopen();
  pool_->PinWith({[](Extent /*segment*/) { return absl::OkStatus(); }});
  EXPECT_TRUE(Eventually([&] { return pool_->GetReport().pinned_bytes == 4 * kMiB; }));
}

}  // namespace
}  // namespace kvdepot::test
