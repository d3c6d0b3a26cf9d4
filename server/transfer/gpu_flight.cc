#include "server/transfer/gpu_flight.h"

#include "common/text.h"
#include "kernels/coded_copy_cuda.h"
#include "kernels/paged_copy_cuda.h"

namespace kvdepot::transfer {
namespace {

using memory::Allocator;

constexpr size_t kMostEncodedObjects = 65536;

// A kernel's table has the slots of its objects, and then where their GPU copies are.
uint64_t TableBytes(const Part& part, size_t objects) {
  return objects * (part.geometry->rows_per_object + 1) * sizeof(int64_t);
}

// Staged objects are padded as the pools pad them, so that neighbours can cross in one copy.
uint64_t StrideOf(const Part& part, size_t layers) {
  return Allocator::Aligned(layers * part.layer_bytes);
}

}  // namespace

absl::Status GpuFlight::Open(Direction direction, Link& link, cudaStream_t kernels,
                             std::span<std::byte> staging) {
  direction_ = direction;
  link_ = &link;
  kernels_ = kernels;
  staging_ = staging;
  KVD_ASSIGN_OR_RETURN(link_done_, cuda::MakeEvent());
  KVD_ASSIGN_OR_RETURN(kernels_done_, cuda::MakeEvent());
  KVD_ASSIGN_OR_RETURN(overflowed_, cuda::AllocatePinned(kMostEncodedObjects));
  return absl::OkStatus();
}

void GpuFlight::Begin() {
  staged_bytes_ = 0;
  encoded_.clear();
}

uint64_t GpuFlight::room() const { return staging_.size() - Allocator::kAlignment; }

uint64_t GpuFlight::BytesToStage(const Part& part, size_t layers) {
  return TableBytes(part, 1) + (part.route == Route::kHostPool ? StrideOf(part, layers) : 0);
}

absl::Status GpuFlight::CopyDirectly(const Part& part) {
  KVD_RETURN_IF_ERROR(link_->CopyPages(part));
  KVD_CUDA(cudaEventRecord(link_done_.get(), link_->stream()));
  return absl::OkStatus();
}

absl::Status GpuFlight::WriteBack(const Part& part) {
  return Cross(part, {0, part.objects.size(), part.first_layer, part.layers}, nullptr);
}

absl::Status GpuFlight::Stage(Part& part) {
  uint8_t* overflowed = nullptr;
  if (part.coded && direction_ == Direction::kGather) {
    if (!CanStage(part) || encoded_.size() + part.objects.size() > kMostEncodedObjects) {
      for (Part::Object& object : part.objects) object.overflowed = 1;
      return absl::OkStatus();
    }
    overflowed = reinterpret_cast<uint8_t*>(overflowed_.get()) + encoded_.size();
    std::fill_n(overflowed, part.objects.size(), 0);
    for (Part::Object& object : part.objects) encoded_.push_back(&object);
  }
  if (!CanStage(part)) {
    return absl::ResourceExhaustedError(fmt::format(
        "one layer of a chunk needs {} of staging, and has {}; raise gpu_pool.staging_size",
        FormatBytes(BytesToStage(part, 1)), FormatBytes(room())));
  }

  // One slice, unless the part is larger than the staging.
  const size_t layers = BytesToStage(part, part.layers) <= room()
                            ? part.layers
                            : (room() - Allocator::Aligned(TableBytes(part, 1))) / part.layer_bytes;
  const size_t objects = room() / BytesToStage(part, layers);
  for (size_t object = 0; object < part.objects.size(); object += objects) {
    for (size_t layer = 0; layer < part.layers; layer += layers) {
      const Slice slice{object, std::min(objects, part.objects.size() - object),
                        part.first_layer + layer, std::min(layers, part.layers - layer)};
      KVD_RETURN_IF_ERROR(
          StageSlice(part, slice, overflowed != nullptr ? overflowed + object : nullptr));
    }
  }
  return absl::OkStatus();
}

absl::Status GpuFlight::StageSlice(const Part& part, const Slice& slice, uint8_t* overflowed) {
  const uint64_t table_bytes = TableBytes(part, slice.objects);
  const uint64_t data_bytes = slice.objects * BytesToStage(part, slice.layers) - table_bytes;
  KVD_ASSIGN_OR_RETURN(std::byte* const table, Take(Allocator::Aligned(table_bytes) + data_bytes));
  std::byte* const staged = table + Allocator::Aligned(table_bytes);
  const bool crosses_first = direction_ == Direction::kScatter && part.route != Route::kGpuCache;
  if (crosses_first) KVD_RETURN_IF_ERROR(Cross(part, slice, staged));

  const size_t rows = part.geometry->rows_per_object;
  const auto slots = std::span(part.slots).subspan(slice.first_object * rows, slice.objects * rows);
  table_.assign(slots.begin(), slots.end());
  for (const Part::Object& object :
       std::span(part.objects).subspan(slice.first_object, slice.objects)) {
    table_.push_back(object.gpu_copy - part.objects.front().gpu_copy);
  }
  // So small a copy needs a time slice on the GPU, as a kernel does. After the wait, they share
  // one.
  if (crosses_first) KVD_CUDA(cudaStreamWaitEvent(kernels_, link_done_.get()));
  KVD_CUDA(cudaMemcpyAsync(table, table_.data(), table_bytes, cudaMemcpyHostToDevice, kernels_));
  KVD_RETURN_IF_ERROR(Launch(part, slice, reinterpret_cast<int64_t*>(table), staged, overflowed));
  KVD_CUDA(cudaEventRecord(kernels_done_.get(), kernels_));
  if (direction_ == Direction::kScatter || part.route == Route::kGpuCache) return absl::OkStatus();
  KVD_CUDA(cudaStreamWaitEvent(link_->stream(), kernels_done_.get()));
  return Cross(part, slice, staged);
}

absl::StatusOr<std::byte*> GpuFlight::Take(uint64_t bytes) {
  if (staged_bytes_ + bytes > staging_.size()) {
    KVD_CUDA(cudaStreamWaitEvent(link_->stream(), kernels_done_.get()));
    KVD_CUDA(cudaStreamWaitEvent(kernels_, link_done_.get()));
    staged_bytes_ = 0;
  }
  return &staging_[std::exchange(staged_bytes_, staged_bytes_ + bytes)];
}

absl::Status GpuFlight::Cross(const Part& part, const Slice& slice, std::byte* staged) {
  const uint64_t offset = slice.first_layer * part.layer_bytes;
  const uint64_t stride = StrideOf(part, slice.layers);
  const bool whole = part.geometry == nullptr || slice.layers == part.geometry->layers();
  const uint64_t bytes = whole ? stride : slice.layers * part.layer_bytes;
  for (size_t i = 0; i < slice.objects; ++i) {
    const Part::Object& object = part.objects[slice.first_object + i];
    std::byte* const gpu =
        part.route == Route::kHostPool ? staged + i * stride : object.gpu_copy + offset;
    KVD_RETURN_IF_ERROR(link_->CopyObject(gpu, *object.host, offset, bytes));
  }
  KVD_RETURN_IF_ERROR(link_->Flush());
  KVD_CUDA(cudaEventRecord(link_done_.get(), link_->stream()));
  return absl::OkStatus();
}

absl::Status GpuFlight::Launch(const Part& part, const Slice& slice, const int64_t* table,
                               std::byte* staged, uint8_t* overflowed) {
  const layout::Geometry& geometry = *part.geometry;
  kernels::PagedCopy copy{
      .strips = geometry.StripsOf(slice.first_layer, slice.layers),
      .rows = geometry.RowsOf(table, slice.objects, StrideOf(part, slice.layers)),
      .packed = staged - slice.first_layer * part.layer_bytes};
  if (part.route != Route::kHostPool) {
    copy.rows.chunk_offsets = table + copy.rows.count;
    copy.packed = part.objects.front().gpu_copy;
  }
  if (part.coded) {
    KVD_CUDA(kernels::LaunchCodedCopy(
        direction_, geometry.Coded(copy, slice.first_layer, slice.layers, overflowed), kernels_));
  } else {
    KVD_CUDA(kernels::LaunchPagedCopy(direction_, copy, kernels_));
  }
  return absl::OkStatus();
}

bool GpuFlight::HasEnded() const {
  return cudaEventQuery(link_done_.get()) != cudaErrorNotReady &&
         cudaEventQuery(kernels_done_.get()) != cudaErrorNotReady;
}

absl::Status GpuFlight::Finish() {
  KVD_CUDA(cudaEventSynchronize(link_done_.get()));
  KVD_CUDA(cudaEventSynchronize(kernels_done_.get()));
  for (size_t i = 0; i < encoded_.size(); ++i) {
    encoded_[i]->overflowed = static_cast<uint8_t>(overflowed_.get()[i]);
  }
  return absl::OkStatus();
}

}  // namespace kvdepot::transfer
