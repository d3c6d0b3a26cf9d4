#include "server/transfer/queue.h"

#include <algorithm>

namespace kvdepot::transfer {
namespace {

// An idle copier gets a small piece, which is quick to prepare. Each next one is prepared while
// those before it are copied, so it can be larger.
constexpr uint64_t kFirstPieceBytes = 4 * kMiB;

// With this much queued behind a piece, PCIe stays busy even if its end is noticed late. With less,
// the queue polls without a pause.
constexpr uint64_t kAmpleBacklogBytes = 24 * kMiB;
constexpr absl::Duration kPollPause = absl::Microseconds(50);

// After each piece of a queue that yields to another.
constexpr auto kYieldPause = std::chrono::microseconds(300);
// Before asking a job again that had nothing to copy yet.
constexpr auto kRetryPause = std::chrono::microseconds(50);

}  // namespace

void Queue::Add(std::shared_ptr<Job> job) {
  if (!empty()) last_backlog_ = Clock::now();
  jobs_.Add(std::move(job));
}

absl::Duration Queue::Step(const Copier::Wake& wake) {
  if (empty()) return absl::InfiniteDuration();
  if (const Clock::time_point now = Clock::now(); now < paused_until_) {
    return absl::FromChrono(paused_until_ - now);
  }
  if (StartPiece(wake)) return absl::ZeroDuration();
  if (copier_->OldestHasEnded()) {
    EndOldestPiece();
    return absl::ZeroDuration();
  }
  if (!copier_->must_be_polled()) return absl::InfiniteDuration();
  const uint64_t backlog = cost_in_flight_ - flights_.front().piece.cost;
  return backlog < kAmpleBacklogBytes ? absl::ZeroDuration() : kPollPause;
}

bool Queue::StartPiece(const Copier::Wake& wake) {
  if (flights_.size() >= (MustYield() ? 1 : copier_->depth())) return false;
  Job* const job = jobs_.Next();
  if (job == nullptr) return false;
  const uint64_t max_cost =
      std::min(std::max(kFirstPieceBytes, 2 * cost_in_flight_), copier_->piece_bytes());
  Piece& piece = flights_.emplace_back(Flight{job, job->NextPiece(max_cost)}).piece;
  jobs_.Charge(*job, piece.cost > 0 ? piece.cost : max_cost);
  cost_in_flight_ += piece.cost;
  copier_->Start(piece, wake);
  return true;
}

void Queue::EndOldestPiece() {
  const absl::Status status = copier_->FinishOldest();
  const auto [job, piece] = std::move(flights_.front());
  flights_.pop_front();
  cost_in_flight_ -= piece.cost;
  job->PieceEnded(piece, status);
  if (!job->HasMore() && std::ranges::count(flights_, job, &Flight::job) == 0) {
    jobs_.Remove(*job)->Finish();
  } else if (flights_.empty() && MustYield()) {
    paused_until_ = Clock::now() + kYieldPause;
  } else if (piece.cost + cost_in_flight_ == 0 && job->HasMore()) {
    paused_until_ = Clock::now() + kRetryPause;
  }
}

}  // namespace kvdepot::transfer
