#pragma once

#include <chrono>

#include "server/transfer/options.h"

namespace kvdepot::depot {

struct Options {
  uint64_t host_pool_bytes = 4 * kGiB;
  uint64_t host_segment_bytes = 256 * kMiB;
  std::chrono::milliseconds lease_time = std::chrono::seconds(30);
  transfer::Options transfer;
};

}  // namespace kvdepot::depot
