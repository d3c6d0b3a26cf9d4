#include "client/cpp/control_block.h"

#include <absl/debugging/leak_check.h>

#include "common/status.h"

namespace kvdepot::client {

ControlBlock::~ControlBlock() {
  for (uint32_t index = 0; index < kEntries; ++index) {
    // Unmapping under a stalled stream would make it fault later, and end the worker's context.
    if (AwaitsStream(index)) absl::IgnoreLeak(signal_.release());
  }
}

absl::StatusOr<ControlBlock::Turn> ControlBlock::Open(std::shared_ptr<const DaemonProcess> daemon,
                                                      std::optional<CUstream_st*> after) {
  if (after && !signal_) {
    return InvalidArgument("`after` names a CUDA stream, but the layout is in host memory");
  }
  const absl::MutexLock lock(&mutex_);
  uint32_t index = 0;
  while (index < kEntries && !IsFree(index)) ++index;
  if (index == kEntries) {
    return absl::ResourceExhaustedError(
        fmt::format("{} transfers are pending; wait for some to end", kEntries));
  }

  const uint32_t serial = uses_[index].serial % ControlEntry::kMaxSerial + 1;
  entry(index).Open(serial);
  uses_[index] = {.serial = serial, .daemon = std::move(daemon)};
  if (after) KVD_RETURN_IF_ERROR(signal_->Write(*after, entry(index).ready(), serial));
  uses_[index].signalled = after.has_value();
  uses_[index].open = true;
  return Turn{.entry = index, .serial = serial, .alone = ++open_turns_ == 1};
}

void ControlBlock::Close(const Turn& turn) {
  const absl::MutexLock lock(&mutex_);
  entry(turn.entry).Revoke(turn.serial);
  uses_[turn.entry].open = false;
  --open_turns_;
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
