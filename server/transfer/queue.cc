#include "server/transfer/queue.h"

#include <algorithm>

namespace kvdepot::transfer {
namespace {

// An idle link gets a small piece, which is quick to prepare. Each next one is prepared while
// those before it are copied, so it can be larger.
constexpr uint64_t kFirstPieceBytes = 4 * kMiB;
constexpr int kPiecesBySubmitter = 3;

// With this much queued behind a piece, the link stays busy even if its end is noticed late.
constexpr uint64_t kAmpleBacklogBytes = 24 * kMiB;

}  // namespace

Queue::Queue(std::unique_ptr<Copier> copier)
    : copier_(std::move(copier)), thread_([this] { Run(); }) {}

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
      return;
    }
    driver_ = Driver::kSubmitter;
  }
  jobs_.push_back(std::move(job));
  for (int i = 0; i < kPiecesBySubmitter; ++i) StartPiece();
  const absl::MutexLock lock(&mutex_);
  driver_ = Driver::kThread;
}

bool Queue::IsWanted() const {
  return driver_ == Driver::kThread || (stopping_ && driver_ == Driver::kNobody);
}

void Queue::Run() {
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
  std::ranges::move(inbox_, std::back_inserter(jobs_));
  inbox_.clear();
  if (!jobs_.empty() || !flights_.empty()) return true;
  driver_ = Driver::kNobody;
  return false;
}

bool Queue::StartPiece() {
  if (jobs_.empty() || flights_.size() == copier_->depth()) return false;
  const std::shared_ptr<Job> job = jobs_.front();
  if (job->HasMore()) {
    const uint64_t max_bytes = std::max(kFirstPieceBytes, 2 * bytes_in_flight_);
    Flight& flight = flights_.emplace_back(
        Flight{.job = job, .piece = job->NextPiece(std::min(max_bytes, copier_->piece_bytes()))});
    for (const Part& part : flight.piece) flight.bytes += part.bytes();
    bytes_in_flight_ += flight.bytes;
    copier_->Start(flight.piece);
  }
  if (!job->HasMore()) {
    jobs_.pop_front();
    FinishIfDone(job);
  }
  std::ranges::stable_partition(jobs_,
                                [&](const auto& other) { return other->owner() != job->owner(); });
  return true;
}

void Queue::EndOldestPiece() {
  bytes_in_flight_ -= flights_.front().bytes;
  const absl::Status status = copier_->FinishOldest(bytes_in_flight_ < kAmpleBacklogBytes);
  const std::shared_ptr<Job> job = std::move(flights_.front().job);
  flights_.pop_front();
  job->PieceEnded(status);
  if (!job->HasMore()) std::erase(jobs_, job);
  FinishIfDone(job);
}

void Queue::FinishIfDone(const std::shared_ptr<Job>& job) {
  if (!job->HasMore() && std::ranges::count(flights_, job, &Flight::job) == 0) job->Finish();
}

}  // namespace kvdepot::transfer
