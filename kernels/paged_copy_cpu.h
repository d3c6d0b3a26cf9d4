#pragma once

#include "kernels/paged_copy.h"

namespace kvdepot::kernels {

// The CPU twin of LaunchPagedCopy. Runs on the calling thread.
void RunPagedCopy(Direction direction, const PagedCopy& copy);

// Copies many short runs almost as fast as memcpy copies one long one: it writes past the CPU's
// caches, and fetches the start of each run while it copies the one before. So the copies are
// complete, for any thread, only once it has been destroyed.
class StreamingWriter {
 public:
  StreamingWriter() = default;
  StreamingWriter(const StreamingWriter&) = delete;
  StreamingWriter& operator=(const StreamingWriter&) = delete;
  ~StreamingWriter();

  void Copy(std::byte* to, const std::byte* from, size_t bytes);

 private:
  // The run that has yet to be copied.
  std::byte* to_ = nullptr;
  std::span<const std::byte> from_;
};

}  // namespace kvdepot::kernels
