#pragma once

#include <sys/socket.h>

#include <atomic>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "kvdepot/layout.h"
#include "server/cache/lease_table.h"
#include "server/depot/account.h"
#include "server/depot/counters.h"
#include "server/layout/grouping.h"
#include "server/memory/region.h"
#include "server/transfer/device.h"

namespace kvdepot::depot {

// One worker's mapped memory.
struct WorkerMemory {
  transfer::Device* device = nullptr;    // Null if there are no regions.
  cache::GpuCache* gpu_cache = nullptr;  // The device's, if it has one.
  std::vector<memory::Region> regions;
  memory::Region control_block;  // Empty if there is none.

  uint64_t bytes() const {
    uint64_t sum = control_block.bytes;
    for (const memory::Region& region : regions) sum += region.bytes;
    return sum;
  }
};

// Who is attaching.
struct Identity {
  Namespace name_space;
  std::string tenant;            // As verified.
  std::string instance;          // Empty for an instance of its own.
  std::optional<ucred> process;  // Known if it came by the descriptor socket.
  std::string display_name;
  std::map<std::string, std::string> key_options;
  uint32_t instance_ranks = 0;  // 0 if the namespace tells.

  uint32_t ranks() const { return instance_ranks != 0 ? instance_ranks : name_space.ranks; }
};

// One rank's or scheduler's registration. Transfers share its ownership, so the worker's memory
// stays mapped until the last has ended.
struct Attachment {
  // Fixed once it has joined its instance.
  Key token{};
  Identity identity;
  std::shared_ptr<Account> account;
  cache::Clock::time_point since = cache::Clock::now();
  cache::LeaseTable::Holder holder;
  WorkerMemory memory;
  layout::Grouping grouping;         // A scheduler's has no groups.
  std::vector<cache::Space> spaces;  // One for each group.

  std::atomic<bool> detached = false;
  PendingTransfers pending;
  std::atomic<uint64_t> loaded_bytes = 0;
  std::atomic<uint64_t> stored_bytes = 0;
  std::function<void()> on_unmapped;  // Set by whoever detaches it.
};

}  // namespace kvdepot::depot
