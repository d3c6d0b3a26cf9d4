#include <absl/time/clock.h>

#include <numeric>

#include "client/cpp/operation_state.h"

namespace kvdepot {

bool Operation::WaitFor(std::chrono::nanoseconds time) const {
  return state_->WaitFor(absl::FromChrono(time));
}

Outcome Operation::Wait() const {
  state_->WaitFor(absl::InfiniteDuration());
  return state_->outcome();
}

ChunkRange Operation::Cancel() const { return state_->Cancel(); }

bool Operation::slot_buffers_free() const { return state_->SlotBuffersFree(); }

namespace client {

void OperationState::Bind(std::shared_ptr<ControlBlock> block, ControlBlock::Turn turn,
                          std::shared_ptr<const DaemonProcess> daemon) {
  block_ = std::move(block);
  turn_ = turn;
  daemon_ = std::move(daemon);
}

void OperationState::Complete(Outcome outcome) {
  const absl::MutexLock lock(&mutex_);
  if (outcome_) return;
  outcome_ = std::move(outcome);
  if (block_) block_->Close(turn_);
}

void OperationState::Fail(const absl::Status& status) {
  if (block_) block_->entry(turn_.entry).Revoke(turn_.serial);
  Outcome outcome{.status = status, .unfilled_chunks = std::vector<uint32_t>(load_chunks_)};
  std::iota(outcome.unfilled_chunks.begin(), outcome.unfilled_chunks.end(), 0);
  Complete(std::move(outcome));
}

ChunkRange OperationState::Cancel() {
  Fail(absl::CancelledError("the transfer was cancelled"));
  if (const std::shared_ptr<grpc::ClientContext> call = call_.lock()) call->TryCancel();
  return InDoubt();
}

bool OperationState::WaitFor(absl::Duration time) const {
  const absl::Time deadline = absl::Now() + time;
  {
    const absl::MutexLock lock(&mutex_);
    if (!outcome_ &&
        (time <= absl::ZeroDuration() ||
         !mutex_.AwaitWithTimeout(absl::Condition(this, &OperationState::HasOutcome), time))) {
      return false;
    }
  }
  for (absl::Duration pause = absl::Microseconds(50); !InDoubt().empty();
       pause = std::min(2 * pause, absl::Milliseconds(10))) {
    if (absl::Now() >= deadline) return false;
    absl::SleepFor(std::min(pause, deadline - absl::Now()));
  }
  return true;
}

Outcome OperationState::outcome() const {
  const absl::MutexLock lock(&mutex_);
  return outcome_.value_or(Outcome{.status = absl::UnknownError("the transfer has not ended")});
}

bool OperationState::SlotBuffersFree() const {
  const absl::MutexLock lock(&mutex_);
  return outcome_ || block_->entry(turn_.entry).SlotsWereRead(turn_.serial);
}

ChunkRange OperationState::InDoubt() const {
  if (!block_) return {};
  const ChunkRange claimed = block_->entry(turn_.entry).Claimed(turn_.serial);
  return claimed.empty() || daemon_->HasExited() ? ChunkRange{} : claimed;
}

}  // namespace client
}  // namespace kvdepot
