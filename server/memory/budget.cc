#include "server/memory/budget.h"

#include <absl/strings/str_split.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>

#include "common/status.h"
#include "common/text.h"

namespace kvdepot::memory {
namespace {

// The lowest limit from a cgroup up to its root. In a container the root may be all there is.
uint64_t LowestLimit(const std::string& root, std::filesystem::path cgroup, const char* file) {
  uint64_t lowest = UINT64_MAX;
  for (;; cgroup = cgroup.parent_path()) {
    // "max" reads as no number.
    if (uint64_t limit = 0; std::ifstream(root + (cgroup / file).string()) >> limit) {
      lowest = std::min(lowest, limit);
    }
    if (!cgroup.has_relative_path()) return lowest;
  }
}

uint64_t CgroupLimit() {
  uint64_t lowest = UINT64_MAX;
  std::ifstream memberships("/proc/self/cgroup");
  for (std::string line; std::getline(memberships, line);) {
    const std::vector<std::string> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() != 3) continue;
    if (fields[1].empty()) {
      lowest = std::min(lowest, LowestLimit("/sys/fs/cgroup", fields[2], "memory.max"));
    } else if (fields[1] == "memory") {
      lowest = std::min(lowest,
                        LowestLimit("/sys/fs/cgroup/memory", fields[2], "memory.limit_in_bytes"));
    }
  }
  return lowest;
}

}  // namespace

std::string HostLimit::Describe() const {
  return fmt::format("the {} of {}", of_cgroup ? "cgroup's limit" : "machine's memory",
                     FormatBytes(bytes));
}

HostLimit FindHostLimit() {
  const uint64_t machine = static_cast<uint64_t>(sysconf(_SC_PHYS_PAGES)) * sysconf(_SC_PAGESIZE);
  const uint64_t cgroup = CgroupLimit();
  return {.bytes = std::min(machine, cgroup), .of_cgroup = cgroup < machine};
}

absl::Status CheckFits(const HostBudget& budget, const HostLimit& limit) {
  if (budget.bytes() <= limit.bytes) return absl::OkStatus();
  return absl::ResourceExhaustedError(fmt::format(
      "a host pool of {} needs {} with the indexes and the program, which is above {}; lower "
      "host_pool.size{}",
      FormatBytes(budget.pool_bytes), FormatBytes(budget.bytes()), limit.Describe(),
      limit.of_cgroup ? ", or raise the limit" : ""));
}

}  // namespace kvdepot::memory
