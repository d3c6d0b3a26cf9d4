#include "server/depot/waiting_room.h"

#include <algorithm>

#include "common/thread_pool.h"

namespace kvdepot::depot {
namespace {

// A GPU's write to shared memory wakes nobody, so this polls while any transfer is waiting: often
// at first, and less often the longer they wait.
constexpr absl::Duration kFirstPause = absl::Microseconds(10);
constexpr absl::Duration kLongestPause = absl::Microseconds(500);

// Returns whether the operation has left.
bool TryRelease(const std::shared_ptr<Operation>& operation) {
  if (operation->IsReady()) {
    operation->Start();
    return true;
  }
  const absl::Status interruption = operation->Interruption();
  if (!interruption.ok()) operation->Abort(interruption);
  return !interruption.ok();
}

}  // namespace

WaitingRoom::WaitingRoom() : thread_([this] { Run(); }) {}

WaitingRoom::~WaitingRoom() {
  {
    const absl::MutexLock lock(&mutex_);
    stopping_ = true;
  }
  thread_.join();
}

void WaitingRoom::Add(std::shared_ptr<Operation> operation) {
  const absl::MutexLock lock(&mutex_);
  arrivals_.push_back(std::move(operation));
}

void WaitingRoom::Run() {
  NameThread("order-poller");
  std::vector<std::shared_ptr<Operation>> waiting;
  absl::Duration pause = kFirstPause;
  while (true) {
    {
      const absl::MutexLock lock(&mutex_);
      if (waiting.empty()) {
        mutex_.Await(absl::Condition(this, &WaitingRoom::HasNews));
        if (arrivals_.empty()) return;
      } else {
        mutex_.AwaitWithTimeout(absl::Condition(this, &WaitingRoom::HasArrivals), pause);
      }
      pause = arrivals_.empty() ? std::min(pause * 1.1, kLongestPause) : kFirstPause;
      std::ranges::move(arrivals_, std::back_inserter(waiting));
      arrivals_.clear();
    }
    std::erase_if(waiting, TryRelease);
  }
}

}  // namespace kvdepot::depot
