#include "server/transfer/gpu_copier.h"

#include <absl/time/clock.h>
#include <spdlog/spdlog.h>
#include <sysexits.h>

#include <array>

#include "common/cuda.h"
#include "kernels/launch.h"
#include "server/transfer/copy_batch.h"

namespace kvdepot::transfer {
namespace {

// From this length on, the copy engine moves separate spans about as fast as staging does, and
// unlike a kernel it takes no time from the worker. docs/performance.md has the measurement.
constexpr uint64_t kDirectSpanBytes = 64 * kKiB;

constexpr size_t kDepth = 4;
constexpr uint64_t kLargestPiece = 32 * kMiB;
constexpr uint64_t kStagingAlignment = 256;

uint64_t Aligned(uint64_t bytes) {
  return (bytes + kStagingAlignment - 1) / kStagingAlignment * kStagingAlignment;
}

// The objects and layers of a part that are staged together.
struct Slice {
  size_t first_object;
  size_t objects;
  size_t first_layer;
  size_t layers;
};

// The link and the kernels each have a stream, so that one piece crosses the link while another is
// scattered or gathered. A kernel never waits on the link: it would hold the GPU meanwhile.
class GpuCopier final : public Copier {
 public:
  GpuCopier(int ordinal, Direction direction, Path path)
      : ordinal_(ordinal),
        direction_(direction),
        path_(path),
        pages_(direction, /*one_allocation=*/false),
        objects_(direction, /*one_allocation=*/true) {}

  absl::Status Open(std::span<std::byte> staging) {
    KVD_ASSIGN_OR_RETURN(link_, cuda::MakeStream());
    KVD_ASSIGN_OR_RETURN(kernels_, cuda::MakeStream());
    const size_t share = staging.size() / kDepth;
    for (Flight& flight : flights_) {
      flight.staging = staging.first(share);
      staging = staging.subspan(share);
      KVD_ASSIGN_OR_RETURN(flight.link_done, cuda::MakeEvent());
      KVD_ASSIGN_OR_RETURN(flight.kernels_done, cuda::MakeEvent());
    }
    return absl::OkStatus();
  }

  size_t depth() const override { return kDepth; }

  uint64_t piece_bytes() const override {
    const uint64_t share = flights_.front().staging.size();
    return std::min(kLargestPiece, share - share / 64);  // The rest is for the slots.
  }

  void Start(const Piece& piece) override {
    Flight& flight = flights_.at(started_++ % kDepth);
    flight.staged_bytes = 0;
    flight.status = Enqueue(piece, flight);
  }

  absl::Status FinishOldest(bool urgent) override {
    const Flight& flight = flights_.at(finished_++ % kDepth);
    absl::Status status = flight.status;
    if (status.ok()) status = Await(flight.link_done, urgent);
    if (status.ok()) status = Await(flight.kernels_done, urgent);
    if (!status.ok()) Drain();
    return status;
  }

 private:
  struct Flight {
    std::span<std::byte> staging;
    uint64_t staged_bytes = 0;
    // Each follows the flight's last work on its stream.
    cuda::Event link_done;
    cuda::Event kernels_done;
    absl::Status status;
  };

  static uint64_t SlotBytes(const layout::Geometry& geometry, size_t objects) {
    return objects * geometry.rows_per_object * sizeof(int64_t);
  }

  absl::Status Enqueue(const Piece& piece, Flight& flight) {
    KVD_CUDA(cudaSetDevice(ordinal_));
    for (const Part& part : piece) {
      if (part.objects.empty()) continue;
      const layout::Geometry& geometry = *part.geometry;
      const uint64_t room = flight.staging.size() - 2 * kStagingAlignment;
      const uint64_t slot_bytes = SlotBytes(geometry, 1);
      if (PrefersDirect(geometry) || slot_bytes + geometry.layer_bytes > room) {
        KVD_RETURN_IF_ERROR(EnqueueDirect(part, flight));
        continue;
      }
      // One slice, unless a single chunk is larger than the flight's staging.
      const size_t layers = std::min(geometry.layers(), (room - slot_bytes) / geometry.layer_bytes);
      const size_t objects = room / (slot_bytes + layers * geometry.layer_bytes);
      for (size_t object = 0; object < part.objects.size(); object += objects) {
        for (size_t layer = 0; layer < geometry.layers(); layer += layers) {
          const Slice slice{object, std::min(objects, part.objects.size() - object), layer,
                            std::min(layers, geometry.layers() - layer)};
          KVD_RETURN_IF_ERROR(EnqueueStaged(part, slice, flight));
        }
      }
    }
    return absl::OkStatus();
  }

  bool PrefersDirect(const layout::Geometry& geometry) const {
    return path_ == Path::kAuto ? geometry.span_bytes >= kDirectSpanBytes : path_ == Path::kDirect;
  }

  absl::Status EnqueueDirect(const Part& part, const Flight& flight) {
    ForEachSpan(part, [this](std::byte* worker, memory::Extent host) { pages_.Add(worker, host); });
    KVD_RETURN_IF_ERROR(pages_.Submit(link_.get()));
    KVD_CUDA(cudaEventRecord(flight.link_done.get(), link_.get()));
    return absl::OkStatus();
  }

  absl::Status EnqueueStaged(const Part& part, const Slice& slice, Flight& flight) {
    const layout::Geometry& geometry = *part.geometry;
    const uint64_t slot_bytes = SlotBytes(geometry, slice.objects);
    const uint64_t data_bytes = slice.objects * slice.layers * geometry.layer_bytes;
    const uint64_t bytes = Aligned(slot_bytes) + Aligned(data_bytes);
    if (flight.staged_bytes + bytes > flight.staging.size()) {
      KVD_CUDA(cudaStreamWaitEvent(link_.get(), flight.kernels_done.get()));
      KVD_CUDA(cudaStreamWaitEvent(kernels_.get(), flight.link_done.get()));
      flight.staged_bytes = 0;
    }
    std::byte* const slots = &flight.staging[flight.staged_bytes];
    std::byte* const data = slots + Aligned(slot_bytes);
    flight.staged_bytes += bytes;

    if (direction_ == Direction::kScatter) KVD_RETURN_IF_ERROR(Cross(part, slice, data, flight));
    KVD_CUDA(cudaMemcpyAsync(slots, &part.slots[slice.first_object * geometry.rows_per_object],
                             slot_bytes, cudaMemcpyHostToDevice, kernels_.get()));
    if (direction_ == Direction::kScatter) {
      KVD_CUDA(cudaStreamWaitEvent(kernels_.get(), flight.link_done.get()));
    }
    const size_t first_strip = geometry.layer_starts[slice.first_layer];
    const size_t end_strip = geometry.layer_starts[slice.first_layer + slice.layers];
    const kernels::PagedCopy copy{
        .strips = std::span(geometry.strips).subspan(first_strip, end_strip - first_strip),
        .rows = geometry.RowsOf(reinterpret_cast<const int64_t*>(slots), slice.objects,
                                slice.layers * geometry.layer_bytes),
        .packed = data - slice.first_layer * geometry.layer_bytes};
    KVD_RETURN_IF_ERROR(kernels::Enqueue(direction_, copy, kernels_.get()));
    KVD_CUDA(cudaEventRecord(flight.kernels_done.get(), kernels_.get()));
    if (direction_ == Direction::kScatter) return absl::OkStatus();
    KVD_CUDA(cudaStreamWaitEvent(link_.get(), flight.kernels_done.get()));
    return Cross(part, slice, data, flight);
  }

  // Moves a slice over the link, between its objects and `data`.
  absl::Status Cross(const Part& part, const Slice& slice, std::byte* data, const Flight& flight) {
    const uint64_t layer_bytes = part.geometry->layer_bytes;
    for (const memory::Allocation* object :
         std::span(part.objects).subspan(slice.first_object, slice.objects)) {
      object->ForEachExtent(slice.first_layer * layer_bytes, slice.layers * layer_bytes,
                            [&](memory::Extent host) {
                              objects_.Add(data, host);
                              data += host.size();
                            });
    }
    KVD_RETURN_IF_ERROR(objects_.Submit(link_.get()));
    KVD_CUDA(cudaEventRecord(flight.link_done.get(), link_.get()));
    return absl::OkStatus();
  }

  absl::Status Await(const cuda::Event& event, bool urgent) const {
    KVD_CUDA(cudaSetDevice(ordinal_));
    while (!urgent && cudaEventQuery(event.get()) == cudaErrorNotReady) {
      absl::SleepFor(absl::Microseconds(50));
    }
    KVD_CUDA(cudaEventSynchronize(event.get()));
    return absl::OkStatus();
  }

  // After a failure, part of a piece may still be queued. If the streams cannot be drained, the
  // context is lost for good, and only our exit proves to workers that their blocks are safe.
  void Drain() const {
    absl::Status status = cuda::Check(cudaStreamSynchronize(link_.get()), "cudaStreamSynchronize");
    status.Update(cuda::Check(cudaStreamSynchronize(kernels_.get()), "cudaStreamSynchronize"));
    if (status.ok()) return;
    spdlog::critical("exiting after a fatal CUDA error: {}", MessageOf(status));
    std::_Exit(EX_SOFTWARE);
  }

  const int ordinal_;
  const Direction direction_;
  const Path path_;
  cuda::Stream link_;
  cuda::Stream kernels_;
  CopyBatch pages_;
  CopyBatch objects_;

  std::array<Flight, kDepth> flights_;  // A ring.
  size_t started_ = 0;
  size_t finished_ = 0;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Copier>> MakeGpuCopier(int ordinal, Direction direction, Path path,
                                                      std::span<std::byte> staging) {
  auto copier = std::make_unique<GpuCopier>(ordinal, direction, path);
  KVD_RETURN_IF_ERROR(copier->Open(staging));
  return copier;
}

}  // namespace kvdepot::transfer
