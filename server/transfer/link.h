// Only built with the CUDA Toolkit.

#pragma once

#include <absl/status/statusor.h>

#include <span>

#include "server/transfer/copy_batch.h"

namespace kvdepot::transfer {

// Copies in one direction between a GPU and the host pool. Not thread-safe.
//
// A copy engine serves one process until that has nothing ready, so a queue of ours would keep a
// worker's own small copies waiting for milliseconds. A paced link therefore leaves gaps: now and
// then its stream waits for a token copy in the other direction, which is another engine's work.
class Link {
 public:
  // On the calling thread's GPU.
  static absl::StatusOr<Link> Open(Direction direction);

  cudaStream_t stream() const { return stream_.get(); }
  void SetPaced(bool paced) { paced_ = paced; }

  // Whether CopyPages can take each row, through all layers, in one two-dimensional copy.
  static bool CopiesByRow(const Part& part);

  // Straight between the worker's pages and the objects. Requires that they are not coded.
  absl::Status CopyPages(const Part& part);
  // Between some bytes of an object and our own GPU memory. Flush afterwards.
  absl::Status CopyObject(std::byte* gpu, const memory::Allocation& host, uint64_t offset,
                          uint64_t bytes);
  // What is enqueued on the stream afterwards follows every copy so far.
  absl::Status Flush();
  // Waits for all that has been enqueued, also after a failure.
  absl::Status Synchronize();

 private:
  explicit Link(Direction direction)
      : direction_(direction),
        pages_(direction, /*one_allocation=*/false),
        objects_(direction, /*one_allocation=*/true) {}

  absl::Status Add(CopyBatch& batch, std::byte* gpu, memory::Extent host);
  absl::Status CopyRows(const Part& part, size_t object);
  absl::Status CopyTile(const Part& part, std::span<const size_t> objects);
  // Leaves a gap if one is due after these bytes.
  absl::Status Count(uint64_t bytes);
  absl::Status LeaveGap();

  Direction direction_;
  cuda::Stream stream_;
  CopyBatch pages_;
  CopyBatch objects_;

  bool paced_ = false;
  uint64_t since_gap_ = 0;
  cuda::DeviceMemory token_on_gpu_;
  cuda::PinnedMemory token_on_host_;
};

}  // namespace kvdepot::transfer
