// The order in which a queue takes its jobs, and what a failed copy does to one.

#include "server/transfer/queue.h"

#include <absl/synchronization/notification.h>

#include "tests/support/checks.h"

namespace kvdepot::test {
namespace {

// Copies nothing. It holds its first piece until released, and fails one.
class ScriptedCopier final : public transfer::Copier {
 public:
  ScriptedCopier(absl::Notification& release, int failing_piece)
      : release_(release), pieces_to_failure_(failing_piece) {}

  size_t depth() const override { return 2; }
  uint64_t piece_bytes() const override { return 1; }
  void Start(const transfer::Piece& /*piece*/) override {}
  absl::Status FinishOldest(bool /*urgent*/) override {
    release_.WaitForNotification();
    return --pieces_to_failure_ == 0 ? absl::InternalError("failed") : absl::OkStatus();
  }

 private:
  absl::Notification& release_;
  int pieces_to_failure_;
};

// Logs its letter for each piece, and the capital when it finishes.
class LoggingJob final : public transfer::Job {
 public:
  LoggingJob(char letter, uint64_t owner, int pieces, std::string& log)
      : letter_(letter), owner_(owner), pieces_(pieces), log_(log) {}

  uint64_t owner() const override { return owner_; }
  bool HasMore() const override { return pieces_ > 0; }
  transfer::Piece NextPiece(uint64_t /*max_bytes*/) override {
    log_ += letter_;
    --pieces_;
    ++in_flight_;
    return {};
  }
  void PieceEnded(const absl::Status& status) override {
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
  int pieces_;
  int in_flight_ = 0;
  std::string& log_;
};

std::string LogOfThreeJobs(int failing_piece) {
  std::string log;
  absl::Notification release;
  {
    transfer::Queue queue(std::make_unique<ScriptedCopier>(release, failing_piece));
    queue.Submit(std::make_shared<LoggingJob>('a', 1, 5, log));
    queue.Submit(std::make_shared<LoggingJob>('b', 1, 1, log));
    queue.Submit(std::make_shared<LoggingJob>('c', 2, 2, log));
    release.Notify();
  }
  return log;
}

TEST(FaultsQueue, OwnersTakeTurnsAndEachOnesJobsKeepTheirOrder) {
  EXPECT_EQ(LogOfThreeJobs(0), "aaacacaCbAB");
}

TEST(FaultsQueue, AFailedPieceEndsOnlyItsJobAndOnlyOnceTheRestHasDrained) {
  EXPECT_EQ(LogOfThreeJobs(1), "aabAcBcC");
}

}  // namespace
}  // namespace kvdepot::test
