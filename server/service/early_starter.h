#pragma once

#include <absl/container/flat_hash_map.h>
#include <absl/synchronization/mutex.h>
#include <absl/synchronization/notification.h>

#include <memory>
#include <thread>
#include <variant>

#include "common/mailbox.h"
#include "server/service/transfers.h"

namespace kvdepot::service {

// Starts what one worker posts in its mailbox. A call takes as long to get through gRPC as ten
// megabytes take to cross the link, so the worker posts a copy of the request first. The call, when
// it comes, joins the transfer and gets its answer. Thread-safe.
class EarlyStarter {
 public:
  // Requires that the region holds a Mailbox.
  EarlyStarter(depot::Depot& depot, memory::Region region);
  ~EarlyStarter();

  // Returns whether the call's transfer was posted. If not, the caller starts it.
  template <typename Call>
  bool Join(const std::shared_ptr<Call>& call);

 private:
  template <typename Call>
  class Meeting;

  void Run();
  void Collect() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  template <typename Call>
  void Start(const std::string& request) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  depot::Depot& depot_;
  const memory::Region region_;
  Mailbox& mailbox_;
  std::atomic<bool> stopping_ = false;
  absl::Notification stopped_;

  // Only the last post is remembered. A worker posts only when its earlier transfers have ended,
  // and it has revoked their control entries, so a late call for one of those starts nothing.
  absl::Mutex mutex_;
  v1::Control posted_ ABSL_GUARDED_BY(mutex_);
  std::variant<std::shared_ptr<Meeting<LoadCall>>, std::shared_ptr<Meeting<StoreCall>>> meeting_
      ABSL_GUARDED_BY(mutex_);

  std::thread thread_;
};

// The early starters, by the token of their attachment. Thread-safe.
class EarlyStarters {
 public:
  void Add(const std::string& attachment, std::shared_ptr<EarlyStarter> starter) {
    const absl::MutexLock lock(&mutex_);
    starters_[attachment] = std::move(starter);
  }
  void Remove(const std::string& attachment) {
    const absl::MutexLock lock(&mutex_);
    starters_.erase(attachment);
  }
  // Null if the attachment has no mailbox.
  std::shared_ptr<EarlyStarter> Find(const std::string& attachment) {
    const absl::MutexLock lock(&mutex_);
    const auto found = starters_.find(attachment);
    return found == starters_.end() ? nullptr : found->second;
  }

 private:
  absl::Mutex mutex_;
  absl::flat_hash_map<std::string, std::shared_ptr<EarlyStarter>> starters_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace kvdepot::service
