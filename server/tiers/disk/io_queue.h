#pragma once

#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include <memory>
#include <optional>
#include <span>

namespace kvdepot::tiers::disk {

// Reads and writes that run while the caller does something else. Not thread-safe.
class IoQueue {
 public:
  static constexpr size_t kDepth = 128;

  enum class Direction { kRead, kWrite };
  struct Io {
    size_t tag = 0;
    Direction direction = Direction::kRead;
    int file = -1;
    uint64_t offset = 0;
    std::span<std::byte> buffer;
  };
  struct Completion {
    size_t tag = 0;
    int result = 0;  // The bytes moved, or an errno negated.
  };

  // Requires that all I/O has completed.
  virtual ~IoQueue() = default;

  // Requires that fewer than kDepth are running. Small ones may be held back, to go to the disk
  // together, until Wait has to wait or Submit is called.
  virtual void Start(const Io& io) = 0;
  virtual void Submit() {}
  // Unset if none completes in time. With a deadline in the past, it only looks.
  virtual std::optional<Completion> Wait(absl::Time deadline) = 0;
};

// Fails where the kernel is older than 5.11, or io_uring is forbidden.
absl::StatusOr<std::unique_ptr<IoQueue>> OpenUringQueue();

std::unique_ptr<IoQueue> OpenThreadQueue();

}  // namespace kvdepot::tiers::disk
