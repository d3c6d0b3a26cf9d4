#pragma once

#include <absl/synchronization/notification.h>

#include <functional>
#include <thread>

#include "common/thread_pool.h"

namespace kvdepot {

// Runs a task on a thread of its own, again and again, until it is destroyed. The task returns how
// long to pause before its next run.
class Periodic {
 public:
  Periodic(const char* name, std::function<absl::Duration()> task)
      : thread_([this, name, task = std::move(task)] {
          NameThread(name);
          for (absl::Duration pause; !stopping_.WaitForNotificationWithTimeout(pause);) {
            pause = task();
          }
        }) {}
  ~Periodic() { stopping_.Notify(); }

 private:
  absl::Notification stopping_;
  std::jthread thread_;  // Last, so that it is joined first.
};

}  // namespace kvdepot
