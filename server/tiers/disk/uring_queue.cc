#include <absl/time/clock.h>
#include <liburing.h>

#include "common/limits.h"
#include "common/status.h"
#include "server/tiers/disk/io_queue.h"

namespace kvdepot::tiers::disk {
namespace {

class UringQueue final : public IoQueue {
 public:
  ~UringQueue() override {
    if (open_) io_uring_queue_exit(&ring_);
  }

  absl::Status Open() {
    if (const int result = io_uring_queue_init(kDepth, &ring_, 0); result < 0) {
      errno = -result;
      return SystemError("cannot set up io_uring");
    }
    open_ = true;
    if ((ring_.features & IORING_FEAT_EXT_ARG) != 0) return absl::OkStatus();
    return absl::UnimplementedError("the kernel's io_uring is older than that of Linux 5.11");
  }

  void Start(const Io& io) override {
    io_uring_sqe* const entry = io_uring_get_sqe(&ring_);
    if (io.direction == Direction::kRead) {
      io_uring_prep_read(entry, io.file, io.buffer.data(), io.buffer.size(), io.offset);
    } else {
      io_uring_prep_write(entry, io.file, io.buffer.data(), io.buffer.size(), io.offset);
    }
    io_uring_sqe_set_data64(entry, io.tag);
    held_bytes_ += io.buffer.size();
    if (held_bytes_ >= kMostHeldBytes) Submit();
  }

  // What the kernel cannot take now stays queued for the next time.
  void Submit() override {
    held_bytes_ = 0;
    if (io_uring_sq_ready(&ring_) > 0) io_uring_submit(&ring_);
  }

  std::optional<Completion> Wait(absl::Time deadline) override {
    io_uring_cqe* entry = nullptr;
    while (io_uring_peek_cqe(&ring_, &entry) != 0) {
      Submit();
      const absl::Duration left = std::min(deadline - absl::Now(), absl::Seconds(1));
      if (left <= absl::ZeroDuration()) return std::nullopt;
      const timespec pause = absl::ToTimespec(left);
      __kernel_timespec timeout{pause.tv_sec, pause.tv_nsec};
      io_uring_wait_cqe_timeout(&ring_, &entry, &timeout);
    }
    const Completion completion{io_uring_cqe_get_data64(entry), entry->res};
    io_uring_cqe_seen(&ring_, entry);
    return completion;
  }

 private:
  static constexpr size_t kMostHeldBytes = 512 * kKiB;

  io_uring ring_{};
  size_t held_bytes_ = 0;
  bool open_ = false;
};

}  // namespace

absl::StatusOr<std::unique_ptr<IoQueue>> OpenUringQueue() {
  auto queue = std::make_unique<UringQueue>();
  KVD_RETURN_IF_ERROR(queue->Open());
  return queue;
}

}  // namespace kvdepot::tiers::disk
