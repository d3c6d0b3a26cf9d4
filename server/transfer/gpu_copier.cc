#include "server/transfer/gpu_copier.h"

#include <array>

#include "server/transfer/fatal.h"
#include "server/transfer/gpu_flight.h"

namespace kvdepot::transfer {
namespace {

// From these lengths on, the copy engine moves separate spans. It is slower at shorter ones than
// staging is, but a kernel takes time from a busy worker. docs/performance.md has the measurements.
constexpr uint64_t kDirectSpanBytesWhenIdle = 128 * kKiB;
constexpr uint64_t kDirectSpanBytesWhenBusy = 32 * kKiB;
// Up to this many spans, DMA is faster than waiting for a time slice to run a kernel. If they fit
// in one two-dimensional copy, it is also faster than launching one.
constexpr uint64_t kFewSpans = 64;

// A short load waits for all that is in flight, which is up to 3 ms of copying.
constexpr size_t kFlights = 4;
constexpr uint64_t kLargestPiece = 32 * kMiB;

// Chooses each part's path, and keeps a ring of flights.
class GpuCopier final : public Copier {
 public:
  GpuCopier(const GpuCopierOptions& options, Link link, cuda::Stream kernels)
      : options_(options), link_(std::move(link)), kernels_(std::move(kernels)) {}

  absl::Status Open() {
    const size_t share = options_.staging.size() / kFlights;
    for (size_t i = 0; i < kFlights; ++i) {
      KVD_RETURN_IF_ERROR(flights_.at(i).Open(options_.direction, link_, kernels_.get(),
                                              options_.staging.subspan(i * share, share)));
    }
    return absl::OkStatus();
  }

  size_t depth() const override { return kFlights; }
  uint64_t piece_bytes() const override {
    const uint64_t share = options_.staging.size() / kFlights;
    // The rest of the share is for the slots.
    return share == 0 ? kLargestPiece : std::min(kLargestPiece, share - share / 64);
  }
  bool must_be_polled() const override { return true; }

  void Start(Piece& piece, const Wake& /*wake*/) override {
    const size_t number = started_++ % kFlights;
    statuses_.at(number) = Enqueue(piece, flights_.at(number));
  }

  bool OldestHasEnded() override { return flights_.at(finished_ % kFlights).HasEnded(); }

  absl::Status FinishOldest() override {
    const size_t number = finished_++ % kFlights;
    absl::Status status = statuses_.at(number);
    status.Update(cuda::Check(cudaSetDevice(options_.ordinal), "cudaSetDevice"));
    if (status.ok()) status = flights_.at(number).Finish();
    if (!status.ok()) Quiesce();
    return status;
  }

 private:
  absl::Status Enqueue(Piece& piece, GpuFlight& flight) {
    flight.Begin();
    KVD_CUDA(cudaSetDevice(options_.ordinal));
    // A worker that waits for a piece is about to compute, and has no copy of its own to make.
    const bool busy = piece.awaited || options_.probe->IsBusy();
    link_.SetPaced(busy && !piece.awaited);
    for (Part& part : piece.parts) {
      if (part.route == Route::kWriteBack) {
        KVD_RETURN_IF_ERROR(flight.WriteBack(part));
      } else if (IsDirect(part, flight, busy)) {
        KVD_RETURN_IF_ERROR(flight.CopyDirectly(part));
      } else {
        KVD_RETURN_IF_ERROR(flight.Stage(part));
      }
    }
    return absl::OkStatus();
  }

  bool IsDirect(const Part& part, const GpuFlight& flight, bool busy) const {
    if (part.coded || part.route != Route::kHostPool) return false;
    if (!flight.CanStage(part)) return true;
    if (options_.path != Path::kAuto) return options_.path == Path::kDirect;
    const uint64_t span = part.geometry->span_bytes;
    if (span >= (busy ? kDirectSpanBytesWhenBusy : kDirectSpanBytesWhenIdle)) return true;
    return part.objects.size() * part.cost() / span <= kFewSpans &&
           (busy || Link::CopiesByRow(part));
  }

  // After a failure, part of a piece may still be queued. If it cannot be waited for, the context
  // is lost for good.
  void Quiesce() {
    absl::Status status = link_.Synchronize();
    status.Update(cuda::Check(cudaStreamSynchronize(kernels_.get()), "cudaStreamSynchronize"));
    if (!status.ok()) ExitAfter(status);
  }

  const GpuCopierOptions options_;
  Link link_;
  const cuda::Stream kernels_;

  std::array<GpuFlight, kFlights> flights_;
  std::array<absl::Status, kFlights> statuses_;
  size_t started_ = 0;
  size_t finished_ = 0;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Copier>> MakeGpuCopier(const GpuCopierOptions& options) {
  KVD_ASSIGN_OR_RETURN(Link link, Link::Open(options.direction));
  KVD_ASSIGN_OR_RETURN(cuda::Stream kernels, cuda::MakeStream());
  auto copier = std::make_unique<GpuCopier>(options, std::move(link), std::move(kernels));
  KVD_RETURN_IF_ERROR(copier->Open());
  return copier;
}

}  // namespace kvdepot::transfer
