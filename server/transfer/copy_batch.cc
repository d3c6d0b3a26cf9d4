#include "server/transfer/copy_batch.h"

#include <absl/cleanup/cleanup.h>

namespace kvdepot::transfer {

void CopyBatch::Add(std::byte* gpu, memory::Extent host) {
  // One copy may not span two of the worker's allocations, and those can meet only here.
  constexpr uintptr_t kMappingAlignment = 2 * kMiB;
  if (!bytes_.empty() && gpu - bytes_.back() == gpu_.back() &&
      host.data() - bytes_.back() == host_.back() &&
      (one_allocation_ || cuda::AddressOf(gpu) % kMappingAlignment != 0)) {
    bytes_.back() += host.size();
    return;
  }
  gpu_.push_back(gpu);
  host_.push_back(host.data());
  bytes_.push_back(host.size());
}

absl::Status CopyBatch::Submit(cudaStream_t stream) {
  if (bytes_.empty()) return absl::OkStatus();
  const absl::Cleanup empty = [this] {
    gpu_.clear();
    host_.clear();
    bytes_.clear();
  };
  void** const to = direction_ == Direction::kScatter ? gpu_.data() : host_.data();
  void** const from = direction_ == Direction::kScatter ? host_.data() : gpu_.data();
  if (bytes_.size() == 1) {
    KVD_CUDA(cudaMemcpyAsync(*to, *from, bytes_.front(), cudaMemcpyDefault, stream));
    return absl::OkStatus();
  }
  cudaMemcpyAttributes attributes{.srcAccessOrder = cudaMemcpySrcAccessOrderStream};
  size_t first = 0;
#if CUDART_VERSION >= 13000
  KVD_CUDA(
      cudaMemcpyBatchAsync(to, from, bytes_.data(), bytes_.size(), &attributes, &first, 1, stream));
#else
  size_t failed = 0;
  KVD_CUDA(cudaMemcpyBatchAsync(to, from, bytes_.data(), bytes_.size(), &attributes, &first, 1,
                                &failed, stream));
#endif
  return absl::OkStatus();
}

}  // namespace kvdepot::transfer
