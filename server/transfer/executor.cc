#include "server/transfer/executor.h"

#include <algorithm>

#include "common/thread_pool.h"

namespace kvdepot::transfer {
namespace {

// A GPU's write to shared memory wakes nobody, so ordering points are polled: often at first, and
// less often the longer their jobs wait.
constexpr absl::Duration kFirstPollPause = absl::Microseconds(10);
constexpr absl::Duration kLongestPollPause = absl::Microseconds(500);

}  // namespace

// What crosses PCIe to the host yields to loads, since requests are waiting for those.
Executor::Executor(std::string thread_name, Copiers copiers)
    : loads_(std::move(copiers.loads), Order::kShortestFirst),
      stores_(std::move(copiers.stores), Order::kArrival, copiers.write_backs ? nullptr : &loads_) {
  if (copiers.write_backs) {
    write_backs_.emplace(std::move(copiers.write_backs), Order::kArrival, &loads_);
  }
  thread_ = std::thread([this, name = std::move(thread_name)] {
    NameThread(name.c_str());
    Run();
  });
}

Executor::~Executor() {
  {
    const absl::MutexLock lock(&mutex_);
    stopping_ = woken_ = true;
  }
  thread_.join();
}

void Executor::Post(std::shared_ptr<Job> job) {
  const absl::MutexLock lock(&mutex_);
  inbox_.push_back(std::move(job));
  woken_ = true;
}

void Executor::Wake() {
  const absl::MutexLock lock(&mutex_);
  woken_ = true;
}

void Executor::Run() {
  for (absl::Duration pause; Collect(pause);) {
    pause = PollWaitingJobs();
    pause = std::min(pause, loads_.Step(wake_));
    pause = std::min(pause, stores_.Step(wake_));
    if (write_backs_) pause = std::min(pause, write_backs_->Step(wake_));
  }
}

bool Executor::Collect(absl::Duration pause) {
  const bool is_idle = waiting_.empty() && loads_.empty() && stores_.empty() &&
                       (!write_backs_ || write_backs_->empty());
  const absl::MutexLock lock(&mutex_);
  if (stopping_ && is_idle && inbox_.empty()) return false;
  if (pause > absl::ZeroDuration()) {
    mutex_.AwaitWithTimeout(absl::Condition(this, &Executor::HasNews), pause);
  }
  woken_ = false;
  if (!inbox_.empty()) {
    std::ranges::move(std::exchange(inbox_, {}), std::back_inserter(waiting_));
    poll_pause_ = kFirstPollPause;
    next_poll_ = {};
  }
  return true;
}

absl::Duration Executor::PollWaitingJobs() {
  if (waiting_.empty()) return absl::InfiniteDuration();
  if (const auto now = Queue::Clock::now(); now < next_poll_) {
    return absl::FromChrono(next_poll_ - now);
  }
  for (std::shared_ptr<Job>& job : std::exchange(waiting_, {})) {
    const Job::State state = job->Prepare();
    if (state == Job::State::kWaiting) {
      waiting_.push_back(std::move(job));
    } else if (state == Job::State::kReady) {
      QueueOf(*job).Add(job);
    }
  }
  poll_pause_ = std::min(poll_pause_ * 1.1, kLongestPollPause);
  next_poll_ = Queue::Clock::now() + absl::ToChronoNanoseconds(poll_pause_);
  return poll_pause_;
}

Queue& Executor::QueueOf(const Job& job) {
  if (job.kind() == Job::Kind::kWriteBack && write_backs_) return *write_backs_;
  return job.kind() == Job::Kind::kLoad ? loads_ : stores_;
}

}  // namespace kvdepot::transfer
