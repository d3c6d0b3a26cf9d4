#pragma once

#include <atomic>
#include <cstdint>

namespace kvdepot::depot {

// proto/kvdepot/v1/admin.proto explains each.
struct Counters {
  std::atomic<uint64_t> mapped_bytes = 0;
  std::atomic<uint64_t> pending_transfers = 0;

  std::atomic<uint64_t> lookup_tokens = 0;
  std::atomic<uint64_t> hit_tokens = 0;
  std::atomic<uint64_t> loaded_bytes = 0;
  std::atomic<uint64_t> stored_bytes = 0;
  std::atomic<uint64_t> failed_transfers = 0;
  std::atomic<uint64_t> shed_objects = 0;
};

}  // namespace kvdepot::depot
