// The part of DiskTier that goes over all records, to count, drop or erase some.

#include <absl/time/clock.h>

#include "common/status.h"
#include "server/tiers/disk/disk_tier.h"
#include "server/tiers/disk/index_file.h"

namespace kvdepot::tiers::disk {
namespace {

absl::Time StepDeadline() { return absl::Now() + absl::Seconds(30); }

}  // namespace

// Each step has the writer to itself, so that no slot or block changes hands meanwhile.
absl::Status DiskTier::InSteps(const Sweep& sweep,
                               absl::FunctionRef<absl::StatusOr<bool>(Writer&)> step) {
  for (bool has_more = true; has_more;) {
    if (!sweep.is_wanted()) return absl::CancelledError("it was cut short");
    absl::SleepFor(absl::Microseconds(50));  // Lets a waiting write go first.
    const Pool<Writer>::Loan writer = writer_.Borrow(StepDeadline());
    if (!writer) return absl::DeadlineExceededError("other calls kept the disk busy");
    KVD_ASSIGN_OR_RETURN(has_more, step(*writer));
  }
  return absl::OkStatus();
}

absl::StatusOr<Amount> DiskTier::Run(const Sweep& sweep) {
  Catalog::Scan scan;
  KVD_RETURN_IF_ERROR(InSteps(sweep, [&](Writer& /*writer*/) -> absl::StatusOr<bool> {
    Clearance clearance;
    const bool has_more = catalog_.ScanSome(sweep, scan, clearance);
    if (clearance.emptied.empty()) return has_more;
    KVD_RETURN_IF_ERROR(
        executor_.Run([this, all = std::move(clearance)] { return ClearInIndex(*folder_, all); },
                      StepDeadline()));
    return has_more;
  }));
  if (sweep.action == Sweep::kCount) return scan.found;

  if (uint64_t offset = 0; sweep.action == Sweep::kErase) {
    KVD_RETURN_IF_ERROR(InSteps(sweep, [&](Writer& writer) -> absl::StatusOr<bool> {
      const Listing gap = catalog_.NextGap(offset, 4 * Lane::kBufferBytes);
      KVD_RETURN_IF_ERROR(writer.Zero(gap, StepDeadline()));
      return offset < folder_->manifest().ring_bytes();
    }));
  }
  KVD_RETURN_IF_ERROR(executor_.Run([this] { return folder_->Sync(); }, StepDeadline()));
  return scan.found;
}

}  // namespace kvdepot::tiers::disk
