#pragma once

#include <memory>
#include <vector>

#include "common/control_entry.h"
#include "server/depot/counters.h"
#include "server/depot/requests.h"
#include "server/transfer/job.h"

namespace kvdepot::depot {

// What loads and stores share. An operation is accepted on the RPC thread and posted to its
// device's executor, which does all the rest. It ends exactly once.
class Operation : public transfer::Job {
 public:
  // Makes the checks that need no plan. On an error the caller must Abort.
  absl::Status Accept();
  // Ends an operation that has copied nothing.
  virtual void Abort(const absl::Status& status) = 0;

  Kind kind() const final { return is_load() ? Kind::kLoad : Kind::kStore; }
  State Prepare() final;
  uint64_t owner() const final { return attachment_->holder.attachment; }

 protected:
  Operation(transfer::Direction direction, std::shared_ptr<Attachment> attachment,
            Transfer transfer, Counters& counters);

  // Called on the executor's thread, once the addresses in the request itself have proved good.
  virtual void OnAdmitted() = 0;

  // Why it must not go on: a revocation, a cancellation, a detachment, or its deadline.
  absl::Status Interruption() const;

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
  bool IsReady() const;
  bool HasSlotBuffers() const;
  absl::Status Admit();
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
  bool accepted_ = false;  // It counts as pending.
  bool admitted_ = false;
  cache::Clock::time_point start_;
  cache::GpuCache::Sequence sequence_ = 0;
  std::vector<layout::CopyPlan> plans_;  // One for each transfer group.
};

}  // namespace kvdepot::depot
