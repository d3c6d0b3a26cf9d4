// The order in which a queue takes its jobs, and what a failed copy does to one.

#include "server/transfer/queue.h"

#include <absl/strings/ascii.h>

#include "tests/support/checks.h"

namespace kvdepot::test {
namespace {

using transfer::Order;

// Copies nothing, and fails one piece.
class ScriptedCopier final : public transfer::Copier {
 public:
  explicit ScriptedCopier(int failing_piece = 0) : pieces_to_failure_(failing_piece) {}

  size_t depth() const override { return 2; }
  uint64_t piece_bytes() const override { return 1; }
  bool must_be_polled() const override { return true; }
  void Start(transfer::Piece& /*piece*/, const Wake& /*wake*/) override {}
  bool OldestHasEnded() override { return true; }
  absl::Status FinishOldest() override {
    return --pieces_to_failure_ == 0 ? absl::InternalError("failed") : absl::OkStatus();
  }

 private:
  int pieces_to_failure_;
};

void RunToEnd(transfer::Queue& queue) {
  while (!queue.empty()) queue.Step(nullptr);
}

// Logs its letter for each piece, and the capital when it finishes.
class LoggingJob final : public transfer::Job {
 public:
  LoggingJob(char letter, uint64_t owner, int pieces, std::string& log, uint64_t cost = kMiB)
      : letter_(letter), owner_(owner), cost_(cost), pieces_(pieces), log_(log) {}

  Kind kind() const override { return Kind::kLoad; }
  uint64_t owner() const override { return owner_; }
  uint64_t remaining_bytes() const override { return pieces_ * cost_; }
  bool HasMore() const override { return pieces_ > 0; }
  transfer::Piece NextPiece(uint64_t /*max_cost*/) override {
    log_ += letter_;
    --pieces_;
    ++in_flight_;
    return {.cost = cost_};
  }
  void PieceEnded(const transfer::Piece& /*piece*/, const absl::Status& status) override {
    --in_flight_;
    if (!status.ok()) pieces_ = 0;
  }
  void Finish() override {
    EXPECT_EQ(in_flight_, 0);
    log_ += static_cast<char>(std::toupper(letter_));
  }

 private:
  const char letter_;
  const uint64_t owner_;
  const uint64_t cost_;
  int pieces_;
  int in_flight_ = 0;
  std::string& log_;
};

struct JobScript {
  char letter;
  uint64_t owner;
  int pieces;
  uint64_t cost = kMiB;
};

// The first job has two pieces in flight when the others come.
std::string LogOf(Order order, const std::vector<JobScript>& jobs, int failing_piece = 0) {
  std::string log;
  transfer::Queue queue(std::make_unique<ScriptedCopier>(failing_piece), order);
  for (const auto& [letter, owner, pieces, cost] : jobs) {
    queue.Add(std::make_shared<LoggingJob>(letter, owner, pieces, log, cost));
    while (log.size() < 2) queue.Step(nullptr);
  }
  RunToEnd(queue);
  return log;
}

std::string PiecesOf(std::string log) {
  std::erase_if(log, absl::ascii_isupper);
  return log;
}

TEST(FaultsQueue, OwnersTakeTurnsAndEachOnesStoresKeepTheirOrder) {
  EXPECT_EQ(LogOf(Order::kArrival, {{'a', 1, 5}, {'b', 1, 1}, {'c', 2, 2}}), "aacacaCabAB");
}

TEST(FaultsQueue, OwnersGetEqualBytesWhateverTheSizeOfTheirPieces) {
  EXPECT_EQ(PiecesOf(LogOf(Order::kArrival, {{'a', 1, 4, 4 * kMiB}, {'b', 2, 10}})),
            "aabbbbabbbbabb");
}

TEST(FaultsQueue, AShortLoadOvertakesALongOneButCannotStarveIt) {
  EXPECT_EQ(LogOf(Order::kShortestFirst, {{'a', 1, 5}, {'b', 1, 1}}), "aabaBaaA");
  EXPECT_EQ(
      PiecesOf(LogOf(Order::kShortestFirst, {{'a', 1, 12, 128 * kMiB}, {'b', 1, 5, 128 * kMiB}})),
      "aabbabbabaaaaaaaa");
}

TEST(FaultsQueue, AFailedPieceEndsOnlyItsJobAndOnlyOnceTheRestHasDrained) {
  EXPECT_EQ(LogOf(Order::kArrival, {{'a', 1, 5}, {'b', 1, 1}, {'c', 2, 2}}, 1), "aacAbcBC");
}

TEST(FaultsQueue, StoresTrickleWhileThereAreLoadsButDoEnd) {
  std::string log;
  transfer::Queue loads(std::make_unique<ScriptedCopier>(), Order::kShortestFirst);
  transfer::Queue stores(std::make_unique<ScriptedCopier>(), Order::kArrival, &loads);
  loads.Add(std::make_shared<LoggingJob>('a', 1, 1, log));
  stores.Add(std::make_shared<LoggingJob>('b', 1, 1, log));
  stores.Add(std::make_shared<LoggingJob>('c', 1, 2, log));
  RunToEnd(stores);
  EXPECT_EQ(log, "bBccC");  // One piece at a time.
}

}  // namespace
}  // namespace kvdepot::test
