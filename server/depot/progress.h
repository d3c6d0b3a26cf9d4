#pragma once

#include <cstdint>
#include <functional>

namespace kvdepot::depot {

// How far an operator's long job has come. proto/kvdepot/v1/admin.proto explains each field.
struct Milestone {
  uint64_t objects = 0;
  uint64_t bytes = 0;
  uint64_t total_objects = 0;
  uint64_t waiting_for = 0;
};

// Called on the job's thread. Returns false once nobody waits for the job, which may then stop.
using Progress = std::function<bool(const Milestone&)>;

}  // namespace kvdepot::depot
