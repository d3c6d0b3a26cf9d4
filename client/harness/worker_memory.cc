#include "client/harness/worker_memory.h"

#include <cstring>

#include "common/status.h"

namespace kvdepot::harness {
namespace {

class HostMemory final : public WorkerMemory {
 public:
  explicit HostMemory(SharedMemory memory) : memory_(std::move(memory)) {}

  std::span<std::byte> bytes() const override { return memory_.bytes(); }

  absl::Status Set(uint8_t every_byte) override {
    std::memset(bytes().data(), every_byte, bytes().size());
    return absl::OkStatus();
  }
  absl::Status Write(size_t offset, std::span<const std::byte> from) override {
    std::memcpy(&bytes()[offset], from.data(), from.size());
    return absl::OkStatus();
  }
  absl::Status Read(size_t offset, std::span<std::byte> to) const override {
    std::memcpy(to.data(), &bytes()[offset], to.size());
    return absl::OkStatus();
  }

  void AddTo(ClientOptions& options) const override { options.host_memory.push_back(memory_); }

 private:
  const SharedMemory memory_;
};

}  // namespace

absl::StatusOr<Backend> ChooseBackend(const std::string& name) {
  if (name == "cpu") return Backend::kCpu;
  const absl::Status gpu = FindGpu().status();
  if (gpu.ok()) return Backend::kCuda;
  if (name == "auto") return Backend::kCpu;
  return Within("there is no GPU to use; try --backend cpu", gpu);
}

absl::StatusOr<std::unique_ptr<WorkerMemory>> WorkerMemory::Create(Backend backend, size_t bytes) {
  if (backend == Backend::kCuda) return AllocateOnGpu(bytes);
  KVD_ASSIGN_OR_RETURN(SharedMemory memory, SharedMemory::Create(bytes));
  return std::make_unique<HostMemory>(std::move(memory));
}

}  // namespace kvdepot::harness
