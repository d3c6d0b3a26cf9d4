#pragma once

#include <absl/synchronization/mutex.h>

#include <thread>

#include "client/harness/paged_worker.h"

namespace kvdepot::bench {

// Objects of 256 bytes, the least that the pool hands out.
inline constexpr harness::ModelShape kTinyModel{.layers = 1, .heads = 1, .head_size = 4};

// An engine of the tenant "busy". Its eight ranks store new prompts and load them back without a
// pause, and its scheduler looks a prompt up every millisecond. Thread-safe.
class BusyEngine {
 public:
  static absl::StatusOr<std::unique_ptr<BusyEngine>> Start(const std::string& socket);

  // The seconds of the slowest lookup since the last call, or the first error of any thread.
  absl::StatusOr<double> TakeSlowestLookup();

 private:
  struct Rank {
    absl::Status Store(std::span<const Key> keys) const;
    absl::Status StoreAndLoad(std::span<const Key> keys) const;

    std::unique_ptr<harness::PagedWorker> kv;
    std::unique_ptr<Client> client;
  };

  // Calls step(0), step(1) and so on, on a new thread.
  void Repeat(std::function<absl::Status(uint64_t)> step);
  absl::Status TimeLookup();

  std::vector<Rank> ranks_;
  std::unique_ptr<Client> scheduler_;

  absl::Mutex mutex_;
  double slowest_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::Status error_ ABSL_GUARDED_BY(mutex_);

  std::vector<std::jthread> threads_;
};

}  // namespace kvdepot::bench
