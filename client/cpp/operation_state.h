#pragma once

#include <absl/synchronization/mutex.h>
#include <grpcpp/client_context.h>

#include <memory>
#include <optional>
#include <vector>

#include "client/cpp/control_block.h"
#include "kvdepot/operation.h"

namespace kvdepot::client {

// What an Operation points to. It has ended when it has an outcome and no chunk is in doubt.
class OperationState {
 public:
  // `load_chunks` is 0 for a store.
  explicit OperationState(size_t load_chunks) : load_chunks_(load_chunks) {}

  // Call both before the Operation is handed out, or neither if the transfer is refused.
  void Bind(std::shared_ptr<ControlBlock> block, ControlBlock::Turn turn,
            std::shared_ptr<const DaemonProcess> daemon);
  void SetCall(std::weak_ptr<grpc::ClientContext> call) { call_ = std::move(call); }

  // The first of these decides the outcome, and revokes the transfer.
  void Complete(Outcome outcome);
  // Use this if the daemon has not reported its work. No chunk counts as filled.
  void Fail(const absl::Status& status);

  ChunkRange Cancel();
  bool WaitFor(absl::Duration time);
  Outcome outcome() const;
  bool HasFailed() const;
  bool SlotBuffersFree() const;
  size_t load_chunks() const { return load_chunks_; }

  // Both wait for a load's first `layers`, or its outcome. The first is false if time runs out.
  bool WaitForLayers(uint32_t layers, absl::Duration time);
  absl::Status EnqueueWait(uint32_t layers, CUstream_st* stream);

  // Returns whether there is an outcome, having taken it from the daemon's receipt if need be.
  bool Poll();
  // If this load fails, `store` is revoked before any waiting stream goes on; so it never starts.
  // Fails if that is too late.
  absl::Status AddDependent(std::shared_ptr<OperationState> store);

 private:
  bool AwaitOutcome(absl::Time deadline);
  void CompleteLocked(Outcome outcome) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void End(Outcome outcome) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  ChunkRange InDoubt() const;
  bool HasOutcome() const ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return outcome_.has_value(); }

  const size_t load_chunks_;
  std::shared_ptr<ControlBlock> block_;
  ControlBlock::Turn turn_;
  std::shared_ptr<const DaemonProcess> daemon_;
  std::weak_ptr<grpc::ClientContext> call_;

  mutable absl::Mutex mutex_;  // Taken before a dependent's.
  std::optional<Outcome> outcome_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::shared_ptr<OperationState>> dependents_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace kvdepot::client
