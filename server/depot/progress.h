#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

namespace kvdepot::depot {

// How far an operator's long job has come. proto/kvdepot/v1/admin.proto explains each field.
struct Milestone {
  struct LeftOut {
    std::string tier;
    std::string reason;
    uint64_t objects = 0;
    bool earlier = false;
  };
  struct InTier {
    std::string tier;
    uint64_t objects = 0;
    uint64_t bytes = 0;
  };

  uint64_t objects = 0;
  uint64_t bytes = 0;
  uint64_t total_objects = 0;
  uint64_t waiting_for = 0;
  std::vector<LeftOut> left_out;
  std::vector<InTier> tiers;
  bool erased = false;
};

// Called on the job's thread. Returns false once nobody waits for the job, which may then stop.
using Progress = std::function<bool(const Milestone&)>;

}  // namespace kvdepot::depot
