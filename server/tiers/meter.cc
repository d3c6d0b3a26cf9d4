#include "server/tiers/meter.h"

#include <absl/time/clock.h>
#include <spdlog/spdlog.h>

#include "common/status.h"

namespace kvdepot::tiers {

void Meter::CountRead(uint64_t bytes) {
  const absl::MutexLock lock(&mutex_);
  report_.read_bytes += bytes;
}

void Meter::CountWritten(uint64_t bytes) {
  const absl::MutexLock lock(&mutex_);
  report_.written_bytes += bytes;
}

void Meter::CountLateCall() {
  const absl::MutexLock lock(&mutex_);
  ++report_.late_calls;
}

void Meter::CountFailure(const absl::Status& error) {
  absl::ReleasableMutexLock lock(&mutex_);
  ++report_.failures;
  report_.last_error = error;
  if (absl::Now() < quiet_until_) return;
  quiet_until_ = absl::Now() + absl::Seconds(30);
  const std::string line =
      fmt::format("{} tier, failure {}: {}", report_.name, report_.failures, MessageOf(error));
  lock.Release();
  spdlog::warn("{}", line);
}

Tier::Report Meter::GetReport() const {
  const absl::MutexLock lock(&mutex_);
  return report_;
}

}  // namespace kvdepot::tiers
