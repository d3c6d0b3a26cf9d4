// A private daemon with one pretend worker, and the machine beside them.

#pragma once

#include <CLI/CLI.hpp>
#include <memory>
#include <string>
#include <thread>

#include "bench/transfer/machine.h"
#include "client/harness/memory_folder.h"
#include "client/harness/paged_worker.h"
#include "client/harness/private_daemon.h"

namespace kvdepot::bench {

struct TestbedOptions {
  // Gives a command a flag for each of these, but the window.
  void AddTo(CLI::App& app);

  // Of one prompt.
  size_t chunks() const { return tokens / shape.block_tokens; }

  std::string backend = "auto";
  harness::ModelShape shape;
  uint32_t tokens = 8192;
  size_t blocks = 0;   // The fewest that the worker has.
  std::string sample;  // A file of KV to use instead of random bytes.
  std::string path = "auto";
  std::string codec = "none";
  bool gpu_cache = false;
  bool surviving = false;
  uint32_t threads = std::clamp(std::thread::hardware_concurrency(), 1U, 4U);
  bool json = false;
};

class Testbed {
 public:
  // The daemon has room for a little more than `prompts`, and so has the worker.
  static absl::StatusOr<std::unique_ptr<Testbed>> Create(const TestbedOptions& options,
                                                         size_t prompts);

  harness::Backend backend() const { return backend_; }
  // The GPU's name, or the number of threads.
  const std::string& device() const { return device_; }
  size_t blocks() const { return blocks_; }

  harness::PrivateDaemon& daemon() { return *daemon_; }
  harness::PagedWorker& worker() { return *worker_; }
  Client& client() { return *client_; }
  Machine& machine() { return *machine_; }

  // Each call gives others.
  std::vector<Key> NewKeys(size_t chunks);
  std::vector<int64_t> Shuffled(size_t count, size_t length);

  // Computes and stores a new prompt, untimed, and returns its keys. Not with a window.
  absl::StatusOr<std::vector<Key>> StoreNewPrompt(size_t chunks);
  // Returns once no store is still being written back from the GPU cache.
  absl::Status AwaitWriteBacks();

 private:
  Testbed() = default;

  harness::Backend backend_ = harness::Backend::kCpu;
  std::string device_;
  size_t blocks_ = 0;
  uint64_t seed_ = 0;
  const harness::MemoryFolder pool_folder_;
  std::unique_ptr<harness::PrivateDaemon> daemon_;
  std::unique_ptr<harness::PagedWorker> worker_;
  std::unique_ptr<Client> client_;
  std::unique_ptr<Machine> machine_;
};

// Waits for a transfer, and fails unless it has moved exactly `bytes`.
absl::Status AwaitWhole(const Operation& operation, uint64_t bytes);

}  // namespace kvdepot::bench
