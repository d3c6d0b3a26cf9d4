#pragma once

#include <absl/synchronization/mutex.h>

#include <memory>
#include <optional>
#include <vector>

#include "client/cpp/gpu_export.h"
#include "common/control_entry.h"
#include "common/limits.h"

namespace kvdepot::client {

// Hands out the control entries of one client, across all its attachments. Thread-safe.
class ControlBlock {
 public:
  static constexpr uint32_t kEntries = 4 * limits::kPendingTransfers;
  static constexpr size_t kBytes = kEntries * sizeof(ControlEntry);

  // One transfer's use of an entry.
  struct Turn {
    uint32_t entry = 0;
    uint32_t serial = 0;
  };

  // `memory` has kBytes. `signal` writes into it, and is null for a worker without a GPU.
  ControlBlock(SharedMemory memory, std::unique_ptr<StreamSignal> signal)
      : memory_(std::move(memory)), signal_(std::move(signal)) {}
  ~ControlBlock();

  // Opens an entry for a transfer with `daemon`, and makes `after` mark its ordering point.
  absl::StatusOr<Turn> Open(std::shared_ptr<const DaemonProcess> daemon,
                            std::optional<CUstream_st*> after);
  // Revokes the turn, and releases the streams that wait for it. The entry is reused once neither
  // the daemon nor a stream can still write to it.
  void Close(const Turn& turn);

  // Makes `stream` wait until the turn's first `layers` are loaded, or its waits are released.
  absl::Status EnqueueWait(const Turn& turn, uint32_t layers, CUstream_st* stream) const;

  ControlEntry& entry(uint32_t index) const {
    return reinterpret_cast<ControlEntry*>(memory_.bytes().data())[index];
  }
  bool on_gpu() const { return signal_ != nullptr; }
  int descriptor() const { return memory_.descriptor(); }

 private:
  // The last use of an entry.
  struct Use {
    uint32_t serial = 0;
    bool open = false;
    bool signalled = false;
    std::shared_ptr<const DaemonProcess> daemon;
  };

  absl::StatusOr<Turn> Take(std::shared_ptr<const DaemonProcess> daemon, bool signalled);
  bool AwaitsStream(uint32_t index) const ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  bool IsFree(uint32_t index) const ABSL_SHARED_LOCKS_REQUIRED(mutex_);

  const SharedMemory memory_;
  std::unique_ptr<StreamSignal> signal_;

  // Never held in a CUDA call, which may block until Close has let a waiting stream go on.
  absl::Mutex mutex_;
  std::vector<Use> uses_ ABSL_GUARDED_BY(mutex_) = std::vector<Use>(kEntries);
};

}  // namespace kvdepot::client
