// Only built with the CUDA Toolkit.

#pragma once

#include <span>
#include <vector>

#include "server/transfer/link.h"

namespace kvdepot::transfer {

// One piece's work on a GPU, and the staging memory for it. Not thread-safe.
//
// The link and the kernels each have a stream, so that one piece crosses the link while another is
// scattered or gathered. A kernel never waits on the link: it would hold the GPU meanwhile.
class GpuFlight {
 public:
  // What it is given must outlive it.
  absl::Status Open(Direction direction, Link& link, cudaStream_t kernels,
                    std::span<std::byte> staging);

  // Requires that the work of the piece before has ended.
  void Begin();

  bool CanStage(const Part& part) const { return BytesToStage(part, 1) <= room(); }

  // Each enqueues one part, which must stay in place until it has ended.
  absl::Status CopyDirectly(const Part& part);
  absl::Status Stage(Part& part);
  absl::Status WriteBack(const Part& part);

  // Also true after a CUDA error, which Finish then returns.
  bool HasEnded() const;
  absl::Status Finish();

 private:
  // The objects and layers of a part that one kernel takes.
  struct Slice {
    size_t first_object;
    size_t objects;
    size_t first_layer;
    size_t layers;
  };

  uint64_t room() const;
  // For some layers of one object.
  static uint64_t BytesToStage(const Part& part, size_t layers);

  absl::Status StageSlice(const Part& part, const Slice& slice, uint8_t* overflowed);
  // Staging that the flight's earlier work no longer needs by the time that this work starts.
  absl::StatusOr<std::byte*> Take(uint64_t bytes);
  // Moves a slice over the link, between its objects and their GPU copies, or else `staged`.
  absl::Status Cross(const Part& part, const Slice& slice, std::byte* staged);
  absl::Status Launch(const Part& part, const Slice& slice, const int64_t* table, std::byte* staged,
                      uint8_t* overflowed);

  Direction direction_ = Direction::kScatter;
  Link* link_ = nullptr;
  cudaStream_t kernels_ = nullptr;
  std::span<std::byte> staging_;
  // Each follows the flight's last work on its stream.
  cuda::Event link_done_;
  cuda::Event kernels_done_;
  cuda::PinnedMemory overflowed_;  // A byte for each of `encoded_`.

  uint64_t staged_bytes_ = 0;
  std::vector<Part::Object*> encoded_;
  std::vector<int64_t> table_;
};

}  // namespace kvdepot::transfer
