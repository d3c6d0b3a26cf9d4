#include <unistd.h>

#include "common/thread_pool.h"
#include "server/tiers/disk/io_queue.h"

namespace kvdepot::tiers::disk {
namespace {

class ThreadQueue final : public IoQueue {
 public:
  void Start(const Io& io) override {
    if (!threads_) threads_.emplace("disk-io", kThreads);
    threads_->Post([this, io] {
      const ssize_t moved = io.direction == Direction::kRead
                                ? pread(io.file, io.buffer.data(), io.buffer.size(), io.offset)
                                : pwrite(io.file, io.buffer.data(), io.buffer.size(), io.offset);
      const int result = moved < 0 ? -errno : static_cast<int>(moved);
      const absl::MutexLock lock(&mutex_);
      completions_.push_back({io.tag, result});
    });
  }

  std::optional<Completion> Wait(absl::Time deadline) override {
    const absl::MutexLock lock(&mutex_);
    if (!mutex_.AwaitWithDeadline(absl::Condition(this, &ThreadQueue::HasNews), deadline)) {
      return std::nullopt;
    }
    const Completion completion = completions_.front();
    completions_.pop_front();
    return completion;
  }

 private:
  static constexpr size_t kThreads = 8;

  bool HasNews() const ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return !completions_.empty(); }

  absl::Mutex mutex_;
  std::deque<Completion> completions_ ABSL_GUARDED_BY(mutex_);

  std::optional<ThreadPool> threads_;  // Started by the first I/O. Last, to be joined first.
};

}  // namespace

std::unique_ptr<IoQueue> OpenThreadQueue() { return std::make_unique<ThreadQueue>(); }

}  // namespace kvdepot::tiers::disk
