#include "server/depot/recent_warnings.h"

#include <absl/time/clock.h>
#include <spdlog/spdlog.h>

namespace kvdepot::depot {
namespace {

constexpr absl::Duration kLogPeriod = absl::Minutes(1);
constexpr size_t kMostWarnings = 64;

}  // namespace

void RecentWarnings::Raise(const std::string& text) {
  const absl::Time now = absl::Now();
  const absl::MutexLock lock(&mutex_);
  ForgetOld(now);
  const bool is_full = logged_at_.size() >= kMostWarnings && !logged_at_.contains(text);
  const std::string shown = is_full ? "more tenants are at their limits than can be listed" : text;
  absl::Time& logged_at = logged_at_.try_emplace(shown, absl::InfinitePast()).first->second;
  if (now - logged_at < kLogPeriod) return;
  logged_at = now;
  spdlog::warn("{}", shown);
}

std::vector<std::string> RecentWarnings::List() {
  const absl::MutexLock lock(&mutex_);
  ForgetOld(absl::Now());
  std::vector<std::string> texts;
  texts.reserve(logged_at_.size());
  for (const auto& [text, logged_at] : logged_at_) texts.push_back(text);
  return texts;
}

void RecentWarnings::ForgetOld(absl::Time now) {
  std::erase_if(logged_at_, [&](const auto& each) { return now - each.second > 2 * kLogPeriod; });
}

}  // namespace kvdepot::depot
