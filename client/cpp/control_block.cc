#include "client/cpp/control_block.h"

#include <absl/debugging/leak_check.h>

#include "common/status.h"

namespace kvdepot::client {

ControlBlock::~ControlBlock() {
  bool in_use = signal_ && signal_->IsAwaited();
  for (uint32_t index = 0; index < kEntries; ++index) in_use = in_use || AwaitsStream(index);
  // Unmapping under a stalled stream would make it fault later, and end the worker's context.
  if (in_use) absl::IgnoreLeak(signal_.release());
}

absl::StatusOr<ControlBlock::Turn> ControlBlock::Open(std::shared_ptr<const DaemonProcess> daemon,
                                                      std::optional<CUstream_st*> after) {
  if (after && !signal_) {
    return InvalidArgument("`after` names a CUDA stream, but the layout is in host memory");
  }
  KVD_ASSIGN_OR_RETURN(const Turn turn, Take(std::move(daemon), after.has_value()));
  if (!after) return turn;
  absl::Status status = signal_->Write(*after, entry(turn.entry).ready(), turn.serial);
  if (status.ok()) return turn;
  entry(turn.entry).ready() = turn.serial;  // No stream will write it.
  Close(turn);
  return status;
}

absl::StatusOr<ControlBlock::Turn> ControlBlock::Take(std::shared_ptr<const DaemonProcess> daemon,
                                                      bool signalled) {
  const absl::MutexLock lock(&mutex_);
  uint32_t index = 0;
  while (index < kEntries && !IsFree(index)) ++index;
  if (index == kEntries) {
    return absl::ResourceExhaustedError(
        fmt::format("{} transfers are pending; wait for some to end", kEntries));
  }

  const uint32_t serial = uses_[index].serial % ControlEntry::kMaxSerial + 1;
  entry(index).Open(serial);
  uses_[index] = {
      .serial = serial, .open = true, .signalled = signalled, .daemon = std::move(daemon)};
  return Turn{.entry = index, .serial = serial};
}

void ControlBlock::Close(const Turn& turn) {
  const absl::MutexLock lock(&mutex_);
  entry(turn.entry).Revoke(turn.serial);
  entry(turn.entry).ReleaseWaits(turn.serial);
  uses_[turn.entry].open = false;
}

absl::Status ControlBlock::EnqueueWait(const Turn& turn, uint32_t layers,
                                       CUstream_st* stream) const {
  if (!signal_) {
    return InvalidArgument("the layout is in host memory, so wait for layers without a stream");
  }
  if (entry(turn.entry).HasReached(turn.serial, layers)) return absl::OkStatus();
  return signal_->Wait(stream, entry(turn.entry).progress(),
                       ControlEntry::ProgressAt(turn.serial, layers));
}

bool ControlBlock::AwaitsStream(uint32_t index) const {
  return uses_[index].signalled && !entry(index).IsReady(uses_[index].serial);
}

bool ControlBlock::IsFree(uint32_t index) const {
  const Use& use = uses_[index];
  return !use.open && !AwaitsStream(index) &&
         (!use.daemon || entry(index).IsUnclaimed(use.serial) || use.daemon->HasExited());
}

}  // namespace kvdepot::client
