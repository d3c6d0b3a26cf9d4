#include "server/depot/lower/read_rate.h"

#include "common/limits.h"

namespace kvdepot::depot {
namespace {

constexpr absl::Duration kLifetime = absl::Seconds(10);
// Less than both of these says more about latency than about bandwidth.
constexpr double kLeastBytes = 32 * kMiB;
constexpr double kLeastSeconds = 0.1;
// Older reads count half, each time that the sum reaches this.
constexpr double kMostSeconds = 2;

}  // namespace

void ReadRate::Begin(absl::Time now) {
  const absl::MutexLock lock(&mutex_);
  if (IsStale(now)) bytes_ = seconds_ = 0;
  if (running_++ == 0) counted_until_ = now;
}

void ReadRate::End(uint64_t bytes, absl::Time now) {
  const absl::MutexLock lock(&mutex_);
  --running_;
  bytes_ += static_cast<double>(bytes);
  seconds_ += absl::ToDoubleSeconds(now - counted_until_);
  counted_until_ = now;
  if (HasEnough()) last_ = bytes_ / seconds_;
  if (seconds_ < kMostSeconds) return;
  bytes_ /= 2;
  seconds_ /= 2;
}

std::optional<double> ReadRate::Current(absl::Time now) const {
  const absl::MutexLock lock(&mutex_);
  return !IsStale(now) && HasEnough() ? std::optional(last_) : std::nullopt;
}

double ReadRate::last() const {
  const absl::MutexLock lock(&mutex_);
  return last_;
}

bool ReadRate::IsStale(absl::Time now) const {
  return running_ == 0 && now > counted_until_ + kLifetime;
}

bool ReadRate::HasEnough() const {
  return seconds_ >= kLeastSeconds || (bytes_ >= kLeastBytes && seconds_ > 0);
}

}  // namespace kvdepot::depot
