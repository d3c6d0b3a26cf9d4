#pragma once

#include <memory>
#include <vector>

#include "common/control_entry.h"
#include "server/depot/counters.h"
#include "server/depot/requests.h"
#include "server/transfer/queue.h"

namespace kvdepot::depot {

// What loads and stores share. An operation is accepted, waits for its ordering point, starts, and
// is then a job of its device's queue. It ends exactly once, and is on one thread at a time.
class Operation : public transfer::Job, public std::enable_shared_from_this<Operation> {
 public:
  // Checks all that can be checked before the ordering point. On an error the caller must Abort.
  absl::Status Accept();

  // Why it must not go on: a revocation, a cancellation, a detachment, or its deadline.
  absl::Status Interruption() const;

  bool IsReady() const;
  // Starting then waits for a copy, which an RPC thread should not.
  bool HasSlotBuffers() const;

  // Requires IsReady().
  void Start();
  // Ends an operation that has copied nothing.
  virtual void Abort(const absl::Status& status) = 0;

  uint64_t owner() const final { return attachment_->holder.attachment; }

 protected:
  Operation(transfer::Direction direction, std::shared_ptr<Attachment> attachment,
            Transfer transfer, Counters& counters);

  // Adds to the totals of the daemon, the namespace and the worker.
  void CountBytes(uint64_t bytes);
  // Call one of these, once, just before answering.
  void MarkSucceeded(const ControlEntry::Receipt& receipt);
  void MarkFailed(const absl::Status& cause);

  // These do nothing without a control entry.
  absl::Status Claim(ChunkRange chunks);
  void Narrow(ChunkRange chunks);
  void MarkLayersLoaded(uint32_t layers);

  const Attachment& attachment() const { return *attachment_; }
  const std::vector<Key>& keys() const { return transfer_.keys; }
  const std::vector<layout::CopyPlan>& plans() const { return plans_; }
  Counters& counters() { return counters_; }
  cache::GpuCache* gpu_cache() const { return attachment_->memory.gpu_cache; }
  cache::GpuCache::Sequence sequence() const { return sequence_; }

 private:
  // How many it takes to plan it: a few bytes of a request can stand for millions.
  uint64_t CountAddresses() const;
  absl::Status FindControlEntry(const Control& control);
  absl::StatusOr<const std::byte*> Locate(const SlotBuffer& buffer) const;
  absl::StatusOr<layout::Addresses> Read(const SlotBuffer& buffer) const;
  absl::Status Plan();
  // Fails as exhausted, and counts nothing, if too much is pending.
  absl::Status StartCounting();
  void StopCounting();
  PendingTransfers::Count& CountIn(PendingTransfers& pending) const {
    return is_load() ? pending.loads : pending.stores;
  }
  bool is_load() const { return direction_ == transfer::Direction::kScatter; }

  const transfer::Direction direction_;
  const std::shared_ptr<Attachment> attachment_;
  Transfer transfer_;
  Counters& counters_;

  ControlEntry* entry_ = nullptr;
  Control control_;
  uint64_t address_count_ = 0;
  bool accepted_ = false;
  cache::Clock::time_point start_;
  cache::GpuCache::Sequence sequence_ = 0;
  std::vector<layout::CopyPlan> plans_;  // One for each transfer group.
};

}  // namespace kvdepot::depot
