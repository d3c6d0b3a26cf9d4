// The part of Depot that changes the size of the host pool.

#include <absl/cleanup/cleanup.h>
#include <absl/time/clock.h>
#include <spdlog/spdlog.h>

#include "common/status.h"
#include "common/text.h"
#include "server/depot/depot.h"

namespace kvdepot::depot {

absl::Status Depot::Resize(uint64_t bytes, const Progress& progress) {
  if (resizing_.test_and_set()) {
    return absl::AbortedError("another resize is under way; try again when it has ended");
  }
  const absl::Cleanup end = [this] { resizing_.clear(); };
  KVD_RETURN_IF_ERROR(memory::CheckFits(BudgetFor(bytes), memory::FindHostLimit()));
  KVD_RETURN_IF_ERROR(pins_.SetPoolBytes(bytes));

  absl::Status status = host_pool_->Resize(bytes);
  // After a failure the pool may have another size than was asked for.
  status.Update(pins_.SetPoolBytes(pool_bytes()));
  cache_.SetMaxObjects(BudgetFor(pool_bytes()).max_objects);
  spdlog::info("the host pool now has {}", FormatBytes(pool_bytes()));
  return status.ok() ? EmptyRetiredSegments(progress) : status;
}

memory::HostBudget Depot::BudgetFor(uint64_t pool_bytes) const {
  Options options = options_;
  options.host_pool_bytes = pool_bytes;
  return options.budget();
}

absl::Status Depot::EmptyRetiredSegments(const Progress& progress) {
  const auto report = [&](const Milestone& milestone) {
    if (progress(milestone) && !host_pool_->stopping()) return absl::OkStatus();
    spdlog::warn("a resize was cut short; some memory stays in use until the next one");
    return absl::CancelledError("the resize was cut short; run it again to free the memory");
  };
  for (bool first = true;; first = false) {
    uint64_t users = 0;
    {
      const absl::MutexLock lock(&mutex_);
      users = leases().size() + counters_.pending.total();
    }
    cache_.Trim();
    KVD_ASSIGN_OR_RETURN(const bool done, host_pool_->ReleaseRetired());
    if (done) return absl::OkStatus();
    if (!first) {
      KVD_RETURN_IF_ERROR(report({.waiting_for = users}));
      absl::SleepFor(absl::Milliseconds(20));
    }
    cache::Sweep sweep(
        cache_, [](const cache::Space& /*space*/) { return true; }, cache::Sweep::Action::kMove);
    while (!sweep.done()) {
      sweep.Step();
      KVD_RETURN_IF_ERROR(report(
          {sweep.swept_objects(), sweep.swept_bytes(), sweep.total_objects(), first ? 0 : users}));
    }
  }
}

}  // namespace kvdepot::depot
