// All that the client needs from CUDA. Without the Toolkit, no_gpu_export.cc refuses each call.

#pragma once

#include <absl/status/statusor.h>

#include <atomic>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "client/cpp/descriptor_channel.h"
#include "kvdepot/shared_memory.h"
#include "kvdepot/v1/layout.pb.h"

struct CUstream_st;

namespace kvdepot::client {

using Bytes = std::span<const std::byte>;

// Memory that the daemon can map.
struct ExportedRegion {
  Bytes bytes;
  // Fills in the message, and sends any descriptors. Called for each attachment.
  std::function<absl::Status(v1::Region&, DescriptorChannel&)> describe;
};

// Lets a stream write to words in shared memory, and wait for them.
class StreamSignal {
 public:
  // Destroy it only when every write has happened, and no stream is waiting.
  virtual ~StreamSignal() = default;

  // The write follows all that is on the stream so far, and makes it visible to other processes.
  virtual absl::Status Write(CUstream_st* stream, std::atomic<uint32_t>& word, uint32_t value) = 0;
  // What comes later on the stream waits until `word` minus `value` is not negative, as an int32.
  virtual absl::Status Wait(CUstream_st* stream, std::atomic<uint32_t>& word, uint32_t value) = 0;
  // Whether a stream has yet to pass one of those waits.
  virtual bool IsAwaited() const = 0;
};

struct GpuExport {
  std::vector<ExportedRegion> regions;
  std::unique_ptr<StreamSignal> signal;
};

// Exports the allocations, all on one GPU, in which `ranges` lie. The signal writes into `words`.
absl::StatusOr<GpuExport> ExportGpuMemory(std::span<const Bytes> ranges, const SharedMemory& words);

}  // namespace kvdepot::client
