#include "server/transfer/queue.h"

#include <absl/time/clock.h>

#include <algorithm>

#include "common/thread_pool.h"

namespace kvdepot::transfer {
namespace {

// An idle link gets a small piece, which is quick to prepare. Each next one is prepared while
// those before it are copied, so it can be larger.
constexpr uint64_t kFirstPieceBytes = 4 * kMiB;
constexpr int kPiecesBySubmitter = 3;

// With this much queued behind a piece, the link stays busy even if its end is noticed late.
constexpr uint64_t kAmpleBacklogBytes = 24 * kMiB;

// A queue that yields sends one first piece at a time, and rests for this long after each.
constexpr absl::Duration kRest = absl::Microseconds(300);
// Before asking a job again that had nothing to copy yet.
constexpr absl::Duration kRetryPause = absl::Microseconds(50);

}  // namespace

Queue::Queue(std::unique_ptr<Copier> copier, Order order, const Queue* higher_priority)
    : higher_priority_(higher_priority),
      copier_(std::move(copier)),
      jobs_(order),
      thread_([this] { Run(); }) {}

Queue::~Queue() {
  {
    const absl::MutexLock lock(&mutex_);
    stopping_ = true;
  }
  thread_.join();
}

void Queue::Submit(std::shared_ptr<Job> job) {
  {
    const absl::MutexLock lock(&mutex_);
    if (driver_ != Driver::kNobody) {
      inbox_.push_back(std::move(job));
      last_backlog_ = absl::Now();
      return;
    }
    driver_ = Driver::kSubmitter;
  }
  jobs_.Add(std::move(job));
  for (int i = 0; i < kPiecesBySubmitter; ++i) StartPiece();
  if (jobs_.Next() == nullptr && flights_.size() == 1 && copier_->OldestEndsSoon())
    EndOldestPiece();
  const absl::MutexLock lock(&mutex_);
  driver_ = jobs_.empty() && inbox_.empty() ? Driver::kNobody : Driver::kThread;
}

absl::Time Queue::LastBacklog() const {
  const absl::MutexLock lock(&mutex_);
  return last_backlog_;
}

bool Queue::IsWanted() const {
  return driver_ == Driver::kThread || (stopping_ && driver_ == Driver::kNobody);
}

void Queue::Run() {
  NameThread("copy-queue");
  while (true) {
    {
      const absl::MutexLock lock(&mutex_, absl::Condition(this, &Queue::IsWanted));
      if (driver_ != Driver::kThread) return;
    }
    while (KeepDriving()) {
      if (!StartPiece()) EndOldestPiece();
    }
  }
}

bool Queue::KeepDriving() {
  const absl::MutexLock lock(&mutex_);
  for (; !inbox_.empty(); inbox_.pop_front()) jobs_.Add(std::move(inbox_.front()));
  if (!jobs_.empty()) return true;
  driver_ = Driver::kNobody;
  return false;
}

bool Queue::StartPiece() {
  if (flights_.size() >= (MustYield() ? 1 : copier_->depth())) return false;
  Job* const job = jobs_.Next();
  if (job == nullptr) return false;
  const uint64_t max_cost =
      std::min(std::max(kFirstPieceBytes, 2 * cost_in_flight_), copier_->piece_bytes());
  Piece& piece = flights_.emplace_back(Flight{job, job->NextPiece(max_cost)}).piece;
  jobs_.Charge(*job, piece.cost > 0 ? piece.cost : max_cost);
  cost_in_flight_ += piece.cost;
  copier_->Start(piece);
  return true;
}

void Queue::EndOldestPiece() {
  cost_in_flight_ -= flights_.front().piece.cost;
  const absl::Status status = copier_->FinishOldest(cost_in_flight_ < kAmpleBacklogBytes);
  const auto [job, piece] = std::move(flights_.front());
  flights_.pop_front();
  job->PieceEnded(piece, status);
  if (!job->HasMore() && std::ranges::count(flights_, job, &Flight::job) == 0) {
    jobs_.Remove(*job)->Finish();
  } else if (flights_.empty() && MustYield()) {
    absl::SleepFor(kRest);
  } else if (piece.cost + cost_in_flight_ == 0 && job->HasMore()) {
    absl::SleepFor(kRetryPause);
  }
}

}  // namespace kvdepot::transfer
