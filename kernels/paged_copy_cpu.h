#pragma once

#include "kernels/paged_copy.h"

namespace kvdepot::kernels {

// The CPU twin of LaunchPagedCopy. Runs on the calling thread.
void RunPagedCopy(Direction direction, const PagedCopy& copy);

// Copies many short runs as fast as memcpy copies one long one, by writing past the CPU's caches.
// Other threads may read the bytes once it has been destroyed.
class StreamingWriter {
 public:
  StreamingWriter() = default;
  StreamingWriter(const StreamingWriter&) = delete;
  StreamingWriter& operator=(const StreamingWriter&) = delete;
  ~StreamingWriter();

  void Copy(std::byte* to, const std::byte* from, size_t bytes);

 private:
  bool needs_fence_ = false;
};

}  // namespace kvdepot::kernels
