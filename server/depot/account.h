#pragma once

#include <atomic>
#include <chrono>
#include <string>

#include "kvdepot/key.h"
#include "kvdepot/layout.h"

namespace kvdepot::depot {

// One tenant's use of one namespace. Thread-safe.
struct Account {
  using Clock = std::chrono::steady_clock;

  void CountLookup(uint64_t tokens, uint64_t hits) {
    lookup_tokens += tokens;
    hit_tokens += hits;
    last_use = Clock::now();
  }
  void CountStore(uint64_t bytes) {
    if (bytes == 0) return;
    last_use = last_store = Clock::now();
    if (stores++ == 0) first_store = last_store.load();
    stored_bytes += bytes;
  }

  const Key id;  // A hash of the next two.
  const std::string tenant;
  const Namespace name_space;

  std::atomic<uint64_t> lookup_tokens = 0;
  std::atomic<uint64_t> hit_tokens = 0;
  std::atomic<uint64_t> loaded_bytes = 0;
  std::atomic<uint64_t> stored_bytes = 0;
  std::atomic<uint64_t> stores = 0;  // That added something.
  std::atomic<Clock::time_point> first_store{};
  std::atomic<Clock::time_point> last_store{};
  std::atomic<Clock::time_point> last_use = Clock::now();
};

}  // namespace kvdepot::depot
