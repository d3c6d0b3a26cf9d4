// Shared memory through which a worker gets a transfer started before its call has arrived. The
// layout is part of the protocol: see docs/protocol.md.

#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cstdint>

namespace kvdepot {

// Holds one serialised request. The worker writes only while it is empty, and the daemon empties
// it.
struct Mailbox {
  enum Content : uint32_t { kEmpty = 0, kLoadRequest = 1, kStoreRequest = 2 };

  void Wake() { syscall(SYS_futex, &content, FUTEX_WAKE, INT32_MAX); }

  // May return early.
  void AwaitContent() { syscall(SYS_futex, &content, FUTEX_WAIT, kEmpty, nullptr); }

  std::atomic<uint32_t> content;
  std::atomic<uint32_t> bytes;
  std::array<char, 256 * 1024 - 8> request;
};

}  // namespace kvdepot
