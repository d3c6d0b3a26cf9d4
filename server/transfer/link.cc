#include "server/transfer/link.h"

#include <algorithm>
#include <numeric>

namespace kvdepot::transfer {
namespace {

// A gap costs about 30 us, and a decoding step may wait for one twice. Requests are waiting for a
// load, so that leaves fewer.
uint64_t BytesBetweenGaps(Direction direction) {
  return direction == Direction::kScatter ? 128 * kMiB : 16 * kMiB;
}
// The driver hands a smaller copy to the GPU as it does a kernel, to wait for our turn there.
constexpr size_t kTokenBytes = 128 * kKiB;

// The driver works on a whole batch before any of it starts.
constexpr size_t kLargestBatch = 512;

// A batch costs a microsecond or so of CPU time for each span, which bounds its speed below this
// length. A two-dimensional copy costs the same for any number, but takes longer to start.
constexpr uint64_t kBatchSpanBytes = 128 * kKiB;
constexpr size_t kFewestLatticeRuns = 16;

// A copy engine remembers where a few stretches of memory lie, and beside a busy worker it stalls
// for 0.6 us to find another. One object reaches into a stretch for each of its layers. So a batch
// goes through a tile of neighbouring objects layer by layer, and they share each stall.
constexpr size_t kTileObjects = 4;
constexpr uint64_t kStretchBytes = 32 * kMiB;
// Below this, the CPU's time for a batch costs more than the stalls do.
constexpr uint64_t kShortestTiledSpanBytes = 32 * kKiB;

int64_t FirstSlotOf(const Part& part, size_t object) {
  return part.slots[object * part.geometry->rows_per_object];
}

// Requires that the tile is in the order of its slots.
bool SharesStalls(const Part& part, std::span<const size_t> tile) {
  const layout::Geometry& geometry = *part.geometry;
  const uint64_t slots = FirstSlotOf(part, tile.back()) - FirstSlotOf(part, tile.front());
  return tile.size() > 1 && geometry.span_bytes >= kShortestTiledSpanBytes &&
         slots * geometry.span_bytes <= kStretchBytes;
}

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
  KVD_ASSIGN_OR_RETURN(link.token_on_gpu_, cuda::Allocate(kTokenBytes));
  KVD_ASSIGN_OR_RETURN(link.token_on_host_, cuda::AllocatePinned(kTokenBytes));
  return link;
}

absl::Status Link::CopyPages(const Part& part) {
  std::vector<size_t> order(part.objects.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](size_t object) { return FirstSlotOf(part, object); });
  const bool has_rows = CopiesByRow(part);
  const auto is_whole = [&](size_t object) {
    return part.objects[object].host->contiguous_start() != nullptr;
  };
  for (size_t first = 0; first < order.size(); first += kTileObjects) {
    const auto tile = std::span(order).subspan(first, std::min(kTileObjects, order.size() - first));
    if (has_rows && std::ranges::all_of(tile, is_whole) && !(paced_ && SharesStalls(part, tile))) {
      for (const size_t object : tile) KVD_RETURN_IF_ERROR(CopyRows(part, object));
    } else {
      KVD_RETURN_IF_ERROR(CopyTile(part, tile));
    }
  }
  return Flush();
}

absl::Status Link::CopyTile(const Part& part, std::span<const size_t> objects) {
  // Long spans may run on through the layers.
  const size_t layers = part.geometry->span_bytes < kBatchSpanBytes ? 1 : part.layers;
  absl::Status status;
  for (size_t layer = 0; layer < part.layers; layer += layers) {
    for (const size_t object : objects) {
      ForEachSpan(part, object, part.first_layer + layer, layers,
                  [&](std::byte* worker, memory::Extent host) {
                    if (status.ok()) status = Add(pages_, worker, host);
                  });
    }
  }
  return status;
}

absl::Status Link::CopyRows(const Part& part, size_t object) {
  std::byte* const host = part.objects[object].host->contiguous_start();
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
    if (direction_ == Direction::kScatter) {
      KVD_CUDA(cudaMemcpy2DAsync(paged, paged_pitch, packed, packed_pitch, strip.run_bytes, runs,
                                 cudaMemcpyHostToDevice, stream()));
    } else {
      KVD_CUDA(cudaMemcpy2DAsync(packed, packed_pitch, paged, paged_pitch, strip.run_bytes, runs,
                                 cudaMemcpyDeviceToHost, stream()));
    }
    KVD_RETURN_IF_ERROR(Count(runs * strip.run_bytes));
  }
  return absl::OkStatus();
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
    const size_t bytes = paced_ ? std::min(host.size(), BytesBetweenGaps(direction_)) : host.size();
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
  return paced_ && since_gap_ >= BytesBetweenGaps(direction_) ? LeaveGap() : absl::OkStatus();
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
  return absl::OkStatus();
}

absl::Status Link::Flush() {
  absl::Status status = pages_.Submit(stream());
  status.Update(objects_.Submit(stream()));
  return status;
}

absl::Status Link::Synchronize() {
  Flush().IgnoreError();  // What cannot be enqueued touches nothing.
  KVD_CUDA(cudaStreamSynchronize(stream()));
  return absl::OkStatus();
}

}  // namespace kvdepot::transfer
