#include <absl/synchronization/notification.h>

#include <cstring>

#include "common/thread_pool.h"
#include "kernels/paged_copy_cpu.h"
#include "server/transfer/device.h"

namespace kvdepot::transfer {
namespace {

// Gives each piece to one of its threads.
class HostCopier final : public Copier {
 public:
  HostCopier(Direction direction, size_t threads)
      : direction_(direction), depth_(4 * threads), threads_(threads) {}

  size_t depth() const override { return depth_; }
  uint64_t piece_bytes() const override { return 4 * kMiB; }

  void Start(const Piece& piece) override {
    threads_.Post([this, &piece, &ended = flights_.emplace_back()] {
      Copy(piece);
      ended.Notify();
    });
  }

  absl::Status FinishOldest(bool /*urgent*/) override {
    flights_.front().WaitForNotification();
    flights_.pop_front();
    return absl::OkStatus();
  }

 private:
  void Copy(const Piece& piece) const {
    kernels::StreamingWriter writer;
    for (const Part& part : piece) {
      ForEachSpan(part, [&](std::byte* worker, memory::Extent host) {
        if (direction_ == Direction::kScatter) {
          writer.Copy(worker, host.data(), host.size());
        } else {
          writer.Copy(host.data(), worker, host.size());
        }
      });
    }
  }

  const Direction direction_;
  const size_t depth_;
  std::deque<absl::Notification> flights_;
  ThreadPool threads_;
};

class HostDevice final : public Device {
 public:
  explicit HostDevice(size_t threads)
      : Device({.name = "host"}, std::make_unique<HostCopier>(Direction::kScatter, threads),
               std::make_unique<HostCopier>(Direction::kGather, threads)) {}

  absl::StatusOr<memory::Region> Import(const memory::Export& exported) override {
    return memory::MapMemfd(std::get<memory::MemfdExport>(exported));
  }

  absl::Status Read(const std::byte* from, std::span<std::byte> to) override {
    std::memcpy(to.data(), from, to.size());
    return absl::OkStatus();
  }
};

}  // namespace

std::unique_ptr<Device> OpenHost(const Options& options) {
  return std::make_unique<HostDevice>(options.cpu_threads);
}

}  // namespace kvdepot::transfer
