#include <absl/time/clock.h>

#include <numeric>
#include <thread>

#include "client/cpp/fork_guard.h"
#include "client/cpp/operation_state.h"
#include "common/limits.h"
#include "common/status.h"

namespace kvdepot {
namespace {

uint32_t LayersUpTo(uint32_t layer) { return std::min<uint32_t>(layer, limits::kLayers) + 1; }

absl::Status BrokenDependency(const absl::Status& load) {
  return absl::AbortedError("nothing is stored, for a load that it depends on failed: " +
                            MessageOf(load));
}

}  // namespace

std::shared_ptr<client::OperationState> Operation::state() const {
  const absl::Status status = client::CheckNotForked();
  if (status.ok()) return state_;
  auto failed = std::make_shared<client::OperationState>(state_->load_chunks());
  failed->Fail(status);
  return failed;
}

bool Operation::WaitFor(std::chrono::nanoseconds time) const {
  return state()->WaitFor(absl::FromChrono(time));
}

Outcome Operation::Wait() const {
  state()->WaitFor(absl::InfiniteDuration());
  return state()->outcome();
}

bool Operation::WaitForLayer(uint32_t layer) const {
  state()->WaitForLayers(LayersUpTo(layer), absl::InfiniteDuration());
  return !state()->HasFailed();
}

bool Operation::LayerWaitEndsWithin(uint32_t layer, std::chrono::nanoseconds time) const {
  return state()->WaitForLayers(LayersUpTo(layer), absl::FromChrono(time));
}

absl::Status Operation::EnqueueWaitForLayer(uint32_t layer, CUstream_st* stream) const {
  return state()->EnqueueWait(LayersUpTo(layer), stream);
}

ChunkRange Operation::Cancel() const { return state()->Cancel(); }

bool Operation::slot_buffers_free() const { return state()->SlotBuffersFree(); }

namespace client {

void OperationState::Bind(std::shared_ptr<ControlBlock> block, ControlBlock::Turn turn,
                          std::shared_ptr<const DaemonProcess> daemon) {
  block_ = std::move(block);
  turn_ = turn;
  daemon_ = std::move(daemon);
}

void OperationState::Complete(Outcome outcome) {
  const absl::MutexLock lock(&mutex_);
  if (!outcome_) CompleteLocked(std::move(outcome));
}

void OperationState::CompleteLocked(Outcome outcome) {
  for (const std::shared_ptr<OperationState>& store : std::exchange(dependents_, {})) {
    const absl::MutexLock lock(&store->mutex_);
    if (!outcome.status.ok() && !store->outcome_) store->End({BrokenDependency(outcome.status)});
  }
  End(std::move(outcome));
}

void OperationState::End(Outcome outcome) {
  outcome_ = std::move(outcome);
  if (block_) block_->Close(turn_);
}

absl::Status OperationState::AddDependent(std::shared_ptr<OperationState> store) {
  const absl::MutexLock lock(&mutex_);
  if (outcome_)
    return outcome_->status.ok() ? absl::OkStatus() : BrokenDependency(outcome_->status);
  if (load_chunks_ == 0) return InvalidArgument("depends_on names a store; name only loads");
  dependents_.push_back(std::move(store));
  return absl::OkStatus();
}

bool OperationState::WaitForLayers(uint32_t layers, absl::Duration time) {
  constexpr absl::Duration kPause = absl::Microseconds(50);  // The count of layers must be polled.
  const absl::Time deadline = absl::Now() + time;
  const absl::MutexLock lock(&mutex_);
  // Until there is an outcome, only the daemon moves the count.
  while (!outcome_ && !block_->entry(turn_.entry).HasReached(turn_.serial, layers)) {
    if (absl::Now() >= deadline) return false;
    mutex_.AwaitWithTimeout(absl::Condition(this, &OperationState::HasOutcome), kPause);
  }
  return true;
}

bool OperationState::HasFailed() const {
  const absl::MutexLock lock(&mutex_);
  return outcome_ && !outcome_->status.ok();
}

absl::Status OperationState::EnqueueWait(uint32_t layers, CUstream_st* stream) {
  return Poll() ? absl::OkStatus() : block_->EnqueueWait(turn_, layers, stream);
}

void OperationState::Fail(const absl::Status& status) {
  Outcome outcome{.status = status, .unfilled_chunks = std::vector<uint32_t>(load_chunks_)};
  std::iota(outcome.unfilled_chunks.begin(), outcome.unfilled_chunks.end(), 0);
  Complete(std::move(outcome));
}

ChunkRange OperationState::Cancel() {
  Fail(absl::CancelledError("the transfer was cancelled"));
  if (const std::shared_ptr<grpc::ClientContext> call = call_.lock()) call->TryCancel();
  return InDoubt();
}

bool OperationState::Poll() {
  const absl::MutexLock lock(&mutex_);
  if (outcome_) return true;
  const auto receipt = block_->entry(turn_.entry).ReceiptOf(turn_.serial);
  if (!receipt) return false;
  CompleteLocked({.bytes = receipt->bytes,
                  .stored_objects = receipt->stored_objects,
                  .present_objects = receipt->present_objects,
                  .skipped_objects = receipt->skipped_objects,
                  .shed_objects = receipt->shed_objects});
  return true;
}

bool OperationState::AwaitOutcome(absl::Time deadline) {
  // Waking a thread can take as long as copying ten megabytes, so a GPU's worker spins for a while
  // first, as it does when it waits for CUDA. Without a GPU, the copy needs the processor.
  constexpr absl::Duration kLongestSpin = absl::Milliseconds(25);
  const absl::Time spin_end = absl::Now() + kLongestSpin;
  while (!Poll()) {
    const absl::Time now = absl::Now();
    if (now >= deadline) return false;
    if (block_->on_gpu() && now < spin_end) {
      std::this_thread::yield();
    } else {
      const absl::MutexLock lock(&mutex_);
      mutex_.AwaitWithDeadline(absl::Condition(this, &OperationState::HasOutcome), deadline);
    }
  }
  return true;
}

bool OperationState::WaitFor(absl::Duration time) {
  const absl::Time deadline = absl::Now() + time;
  if (!AwaitOutcome(deadline)) return false;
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
