#pragma once

#include <atomic>
#include <chrono>
#include <string>

#include "kvdepot/key.h"
#include "kvdepot/layout.h"
#include "server/depot/ids.h"
#include "server/depot/insight/miss_reason.h"
#include "server/depot/purge/target.h"

namespace kvdepot::depot {

// One tenant's use of one namespace. Thread-safe.
struct Account {
  using Clock = std::chrono::steady_clock;

  void CountLookup(uint64_t tokens, uint64_t hits) {
    lookup_tokens += tokens;
    hit_tokens += hits;
    if (hits > 0) has_moved_bytes = true;
    last_use = Clock::now();
  }
  const std::string& name() const { return display_name.empty() ? name_space.model : display_name; }
  PurgeSubject SubjectWith(uint32_t salt) const { return {{tenant_id, id}, model_ids, salt}; }

  void CountStore(uint64_t bytes) {
    if (bytes == 0) return;
    has_moved_bytes = true;
    last_use = last_store = Clock::now();
    if (stores++ == 0) first_store = last_store.load();
    stored_bytes += bytes;
  }

  const Key id;  // A hash of the next two.
  const std::string tenant;
  const Namespace name_space;
  const std::string display_name;  // That of the worker which opened it; may be empty.
  const Key tenant_id = TenantId(tenant);
  const std::vector<Key> model_ids = ModelIds(name_space.model, display_name);

  std::atomic<uint64_t> lookup_tokens = 0;
  std::atomic<uint64_t> hit_tokens = 0;
  std::array<std::atomic<uint64_t>, kMissReasonNames.size()> missed_tokens{};
  // An engine has served a prompt, or a part of one, from its own cache.
  std::atomic<bool> engine_has_hit = false;
  // Since the directory last looked, or a purge took them.
  mutable std::atomic<bool> has_moved_bytes = false;
  std::atomic<uint64_t> loaded_bytes = 0;
  std::atomic<uint64_t> stored_bytes = 0;
  std::atomic<uint64_t> stores = 0;  // That added something.
  std::atomic<Clock::time_point> first_store{};
  std::atomic<Clock::time_point> last_store{};
  std::atomic<Clock::time_point> last_use = Clock::now();
};

}  // namespace kvdepot::depot
