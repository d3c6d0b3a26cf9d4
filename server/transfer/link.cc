#include "server/transfer/link.h"

namespace kvdepot::transfer {
namespace {

// A gap costs about 20 us, and a decoding step may wait for one twice.
constexpr uint64_t kBytesBetweenGaps = 16 * kMiB;
// The driver hands a smaller copy to the GPU as it does a kernel, to wait for our turn there.
constexpr size_t kTokenBytes = 128 * kKiB;

// The driver works on a whole batch before any of it starts.
constexpr size_t kLargestBatch = 256;

// A batch costs a microsecond or so of CPU time for each span, which bounds its speed below this
// length. A two-dimensional copy costs the same for any number, but takes longer to start.
constexpr uint64_t kBatchSpanBytes = 128 * kKiB;
constexpr size_t kFewestLatticeRuns = 16;

// Beside a busy worker, an engine stalls for half a microsecond at each span of a large KV cache.
// Two-dimensional copies on another stream go on meanwhile; batches do not.
constexpr size_t kSideLanes = 1;

}  // namespace

bool Link::CopiesByRow(const Part& part) {
  const layout::Geometry& geometry = *part.geometry;
  if (!geometry.lattice || geometry.lattice->paged_pitch > INT32_MAX ||
      geometry.lattice->runs_per_layer * part.layers < kFewestLatticeRuns ||
      geometry.span_bytes >= kBatchSpanBytes ||
      geometry.span_bytes != geometry.strips.front().run_bytes) {
    return false;
  }
  // One copy may not span two of the worker's allocations.
  const kernels::Strip& last = geometry.strips.back();
  const kernels::Rows rows = geometry.RowsOf(nullptr, 1, 0);
  const std::byte* const end =
      rows.PagedAddress(last, geometry.slot_count - 1, last.runs - 1) + last.run_bytes;
  const CUdeviceptr start = cuda::AddressOf(geometry.strips.front().paged);
  CUdeviceptr base = 0;
  size_t bytes = 0;
  return KVD_DRIVER(cuMemGetAddressRange, &base, &bytes, start).ok() &&
         cuda::AddressOf(end) <= base + bytes;
}

absl::StatusOr<Link> Link::Open(Direction direction) {
  Link link(direction);
  KVD_ASSIGN_OR_RETURN(link.stream_, cuda::MakeStream());
  for (size_t i = 0; i < kSideLanes; ++i) {
    Lane& lane = link.side_lanes_.emplace_back();
    KVD_ASSIGN_OR_RETURN(lane.stream, cuda::MakeStream());
    KVD_ASSIGN_OR_RETURN(lane.done, cuda::MakeEvent());
  }
  KVD_ASSIGN_OR_RETURN(link.gap_done_, cuda::MakeEvent());
  KVD_ASSIGN_OR_RETURN(link.token_on_gpu_, cuda::Allocate(kTokenBytes));
  KVD_ASSIGN_OR_RETURN(link.token_on_host_, cuda::AllocatePinned(kTokenBytes));
  return link;
}

absl::Status Link::CopyPages(const Part& part) {
  const bool by_row = CopiesByRow(part);
  absl::Status status;
  for (size_t object = 0; object < part.objects.size() && status.ok(); ++object) {
    std::byte* const whole = part.objects[object].host->contiguous_start();
    if (by_row && whole != nullptr) {
      status = CopyRows(part, object, whole);
      continue;
    }
    ForEachSpan(part, object, [&](std::byte* worker, memory::Extent host) {
      if (status.ok()) status = Add(pages_, worker, host);
    });
  }
  // The lanes meet here anyway, so a gap that is nearly due comes now.
  status.Update(paced_ && since_gap_ >= kBytesBetweenGaps * 3 / 4 ? LeaveGap() : Flush());
  return status;
}

absl::Status Link::CopyRows(const Part& part, size_t object, std::byte* host) {
  const layout::Geometry& geometry = *part.geometry;
  const auto [paged_pitch, packed_pitch, runs_per_layer] =
      geometry.lattice.value_or(layout::Geometry::Lattice{});
  const kernels::Strip& strip = geometry.StripsOf(part.first_layer, part.layers).front();
  const kernels::Rows rows = geometry.RowsOf(&part.slots[object * geometry.rows_per_object], 1, 0);
  const size_t runs = runs_per_layer * part.layers;
  for (uint32_t row = 0; row < rows.count; ++row) {
    if (rows.Skips(rows.slots[row])) continue;
    std::byte* const paged = rows.PagedAddress(strip, rows.slots[row], 0);
    std::byte* const packed = host + rows.OffsetInChunk(strip, row, 0);
    KVD_ASSIGN_OR_RETURN(cudaStream_t lane, NextLane());
    if (direction_ == Direction::kScatter) {
      KVD_CUDA(cudaMemcpy2DAsync(paged, paged_pitch, packed, packed_pitch, strip.run_bytes, runs,
                                 cudaMemcpyHostToDevice, lane));
    } else {
      KVD_CUDA(cudaMemcpy2DAsync(packed, packed_pitch, paged, paged_pitch, strip.run_bytes, runs,
                                 cudaMemcpyDeviceToHost, lane));
    }
    KVD_RETURN_IF_ERROR(Count(runs * strip.run_bytes));
  }
  return absl::OkStatus();
}

absl::StatusOr<cudaStream_t> Link::NextLane() {
  const size_t turn = rows_since_flush_++;
  const size_t lane = turn % (side_lanes_.size() + 1);
  if (lane == 0) return stream();
  cudaStream_t side = side_lanes_[lane - 1].stream.get();
  if (turn == lane) KVD_CUDA(cudaStreamWaitEvent(side, gap_done_.get()));
  return side;
}

absl::Status Link::CopyObject(std::byte* gpu, const memory::Allocation& host, uint64_t offset,
                              uint64_t bytes) {
  absl::Status status;
  host.ForEachExtent(offset, bytes, [&](memory::Extent extent) {
    if (status.ok()) status = Add(objects_, gpu, extent);
    gpu += extent.size();
  });
  return status;
}

absl::Status Link::Add(CopyBatch& batch, std::byte* gpu, memory::Extent host) {
  while (!host.empty()) {
    const size_t bytes = paced_ ? std::min(host.size(), kBytesBetweenGaps) : host.size();
    batch.Add(gpu, host.first(bytes));
    if (batch.size() == kLargestBatch) KVD_RETURN_IF_ERROR(Flush());
    KVD_RETURN_IF_ERROR(Count(bytes));
    gpu += bytes;
    host = host.subspan(bytes);
  }
  return absl::OkStatus();
}

absl::Status Link::Count(uint64_t bytes) {
  since_gap_ += bytes;
  return paced_ && since_gap_ >= kBytesBetweenGaps ? LeaveGap() : absl::OkStatus();
}

absl::Status Link::LeaveGap() {
  since_gap_ = 0;
  KVD_RETURN_IF_ERROR(Flush());
  if (direction_ == Direction::kScatter) {
    KVD_CUDA(cudaMemcpyAsync(token_on_host_.get(), token_on_gpu_.get(), sizeof(uint32_t),
                             cudaMemcpyDeviceToHost, stream()));
  } else {
    KVD_CUDA(cudaMemcpyAsync(token_on_gpu_.get(), token_on_host_.get(), kTokenBytes,
                             cudaMemcpyHostToDevice, stream()));
  }
  KVD_CUDA(cudaEventRecord(gap_done_.get(), stream()));
  return absl::OkStatus();
}

absl::Status Link::Flush() {
  absl::Status status = pages_.Submit(stream());
  status.Update(objects_.Submit(stream()));
  KVD_RETURN_IF_ERROR(status);
  const size_t rows = std::exchange(rows_since_flush_, 0);
  for (size_t i = 0; i < side_lanes_.size() && i + 1 < rows; ++i) {
    KVD_CUDA(cudaEventRecord(side_lanes_[i].done.get(), side_lanes_[i].stream.get()));
    KVD_CUDA(cudaStreamWaitEvent(stream(), side_lanes_[i].done.get()));
  }
  return absl::OkStatus();
}

absl::Status Link::Synchronize() {
  Flush().IgnoreError();  // What cannot be enqueued touches nothing.
  for (const Lane& lane : side_lanes_) KVD_CUDA(cudaStreamSynchronize(lane.stream.get()));
  KVD_CUDA(cudaStreamSynchronize(stream()));
  return absl::OkStatus();
}

}  // namespace kvdepot::transfer
