#include <sys/mman.h>

#include <cstring>
#include <thread>
#include <vector>

#include "bench/transfer/machine.h"
#include "client/harness/noise.h"
#include "common/limits.h"
#include "common/status.h"

namespace kvdepot::bench {
namespace {

class CpuMachine final : public Machine {
 public:
  CpuMachine(std::span<std::byte> worker, std::byte* host, size_t threads)
      : worker_(worker), host_(host), threads_(threads) {}
  ~CpuMachine() override { munmap(host_, worker_.size()); }

  absl::Status CopyIn(size_t offset, size_t bytes) override {
    return Copy(&worker_[offset], host_ + offset, bytes);
  }
  absl::Status CopyOut(size_t offset, size_t bytes) override {
    return Copy(host_ + offset, &worker_[offset], bytes);
  }

  absl::Status Decode() override { return Forward(1, 8 * kMiB, nullptr); }

  absl::Status Forward(uint32_t layers, uint64_t bytes, const Operation* load) override {
    for (uint32_t layer = 0; layer < layers; ++layer) {
      if (load != nullptr && !load->WaitForLayer(layer)) return load->Wait().status;
      for (size_t i = 0; i < bytes / sizeof(uint64_t); ++i) {
        activations_[i % kMiB] = harness::Mix(activations_[i % kMiB] + 1);
      }
    }
    return absl::OkStatus();
  }

 private:
  absl::Status Copy(std::byte* to, const std::byte* from, size_t bytes) const {
    std::vector<std::jthread> threads;
    for (size_t i = 0; i < threads_; ++i) {
      const size_t first = bytes * i / threads_;
      const size_t end = bytes * (i + 1) / threads_;
      threads.emplace_back([=] { std::memcpy(to + first, from + first, end - first); });
    }
    return absl::OkStatus();
  }

  const std::span<std::byte> worker_;
  std::byte* const host_;
  const size_t threads_;
  std::vector<uint64_t> activations_ = std::vector<uint64_t>(kMiB);
};

}  // namespace

absl::StatusOr<std::unique_ptr<Machine>> MakeCpuMachine(std::span<std::byte> worker,
                                                        size_t threads) {
  void* const host =
      mmap(nullptr, worker.size(), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (host == MAP_FAILED) return SystemError("cannot allocate the limit's buffer");
  (void)madvise(host, worker.size(), MADV_HUGEPAGE);
  return std::make_unique<CpuMachine>(worker, static_cast<std::byte*>(host), threads);
}

}  // namespace kvdepot::bench
