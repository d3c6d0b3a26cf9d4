#pragma once

#include <absl/synchronization/mutex.h>

#include <atomic>
#include <memory>
#include <thread>

#include "client/cpp/calls.h"
#include "client/cpp/registration.h"

namespace kvdepot::client {

// A client's connection to one run of the daemon, from attaching to detaching.
struct Link {
  std::unique_ptr<v1::Cache::Stub> stub;
  std::string attachment;
  std::shared_ptr<const DaemonProcess> daemon;
  std::optional<DaemonInfo> info;
  std::atomic<bool> stalled = false;  // The daemon has missed a deadline, and not answered since.

  absl::Mutex mutex;
  std::vector<std::weak_ptr<grpc::ClientContext>> watched ABSL_GUARDED_BY(mutex);  // See Watch.
};

// Keeps a client attached: whenever it is not, it tries again. Thread-safe.
class Connection {
 public:
  // The registration and the calls must outlive it.
  Connection(std::string socket, const Registration& registration, Calls& calls);
  // Detaches.
  ~Connection();

  // The current link, or why there is none.
  absl::StatusOr<std::shared_ptr<Link>> link() const;
  // Returns whether it has attached or been refused within the timeout.
  bool WaitUntilSettled(absl::Duration timeout) const;

 private:
  void Run();
  // Attaches, and returns when the attachment has ended or could not be made.
  absl::Status Attach(grpc::ClientContext& context, absl::Duration& pause);
  bool IsInvalid() const ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  bool IsSettled() const ABSL_SHARED_LOCKS_REQUIRED(mutex_);

  const std::string socket_;  // Empty to look for one at each attempt.
  const Registration& registration_;
  Calls& calls_;

  mutable absl::Mutex mutex_;
  absl::StatusOr<std::shared_ptr<Link>> link_ ABSL_GUARDED_BY(mutex_);
  grpc::ClientContext* stream_ ABSL_GUARDED_BY(mutex_) = nullptr;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;

  std::thread thread_;
};

}  // namespace kvdepot::client
