#include "server/doctor/checks.h"

#include <sys/resource.h>

#include <filesystem>
#include <fstream>

#include "common/files.h"
#include "common/status.h"
#include "common/text.h"
#include "server/memory/pool_folder.h"
#include "server/tiers/tier.h"
#include "server/transfer/device.h"

namespace kvdepot::doctor {
namespace {

using enum Finding::Result;

void CheckGpus(const config::Settings& settings, std::vector<Finding>& findings) {
  if (const absl::Status usable = transfer::CheckGpusAreUsable(); !usable.ok()) {
    findings.push_back({"driver", kFailed, MessageOf(usable),
                        "or, to serve only host memory, set CUDA_VISIBLE_DEVICES to nothing"});
    return;
  }
  const absl::StatusOr<std::vector<transfer::DeviceInfo>> gpus = transfer::ListGpus();
  if (!gpus.ok() || gpus->empty()) {
    findings.push_back(
        {"driver", settings.reserved_gpus.empty() ? kWarning : kFailed,
         fmt::format("no GPU can be used, so only host memory is served ({})",
                     MessageOf(gpus.status())),
         "for GPU workers, install the NVIDIA driver, give this container their GPUs, and check "
         "CUDA_VISIBLE_DEVICES"});
    return;
  }
  const int version = gpus->front().driver_version;
  findings.push_back(
      {"driver", kOk, fmt::format("supports CUDA {}.{}", version / 1000, version % 1000 / 10)});
  for (const transfer::DeviceInfo& gpu : *gpus) {
    const std::string name = fmt::format("{} ({}) is visible", gpu.name, gpu.uuid);
    findings.push_back(
        gpu.shareable
            ? Finding{"GPU", kOk, name + ", and its compute mode lets processes share it"}
            : Finding{"GPU", kFailed, name + ", but its compute mode admits one process at most",
                      fmt::format("run `nvidia-smi -i {} -c DEFAULT` as root", gpu.uuid)});
  }
  for (const std::string& uuid : settings.reserved_gpus) {
    if (uuid == "all" || std::ranges::count(*gpus, uuid, &transfer::DeviceInfo::uuid) > 0) continue;
    findings.push_back({"GPU", kFailed, Quote(uuid) + " is in gpu_pool.reserve, but not visible",
                        "give this container that GPU, or take it off the list"});
  }
}

Finding CheckSocketFolder(const config::Settings& settings) {
  std::error_code error;
  const std::filesystem::path own = std::filesystem::absolute(settings.socket, error).parent_path();
  const std::filesystem::path folder = NearestExisting(own);
  absl::Status status =
      folder == own ? kvdepot::CheckSocketFolder(settings.socket) : absl::OkStatus();
  if (access(folder.c_str(), W_OK | X_OK) != 0) {
    status = SystemError("cannot write in " + Quote(folder.string()));
  }
  if (status.ok()) return {"socket", kOk, "can be made at " + Quote(settings.socket)};
  return {"socket", kFailed, MessageOf(status),
          "give the folder to the daemon's user, or choose another socket"};
}

Finding CheckProcessHandles() {
  if (OpenOwnProcess().valid()) return {"pidfd", kOk, "either side sees the other's exit at once"};
  return {"pidfd", kWarning,
          "there are none, so from another PID namespace a worker cannot see the daemon's exit",
          "use Linux 5.3 or later and allow pidfd_open, or share the PID namespace"};
}

Finding CheckMemory(const config::Settings& settings) {
  constexpr uint64_t kCudaLibraries = 256 * kMiB;
  const memory::HostBudget budget = settings.depot.budget();
  const memory::HostLimit limit = memory::FindHostLimit();
  const std::string detail = fmt::format("the daemon needs up to {}, against {}",
                                         FormatBytes(budget.bytes()), limit.Describe());
  const char* const fix = "lower host_pool.size, or give the daemon more memory";
  if (budget.bytes() > limit.bytes) return {"memory", kFailed, detail, fix};
  if (budget.bytes() + kCudaLibraries <= limit.bytes) return {"memory", kOk, detail};
  return {
      "memory", kWarning,
      fmt::format("{}, and CUDA's libraries up to {} more", detail, FormatBytes(kCudaLibraries)),
      fix};
}

Finding CheckPoolFolder(const std::string& path, uint64_t pool_bytes) {
  const absl::Status status = memory::PoolFolder::Probe(path, pool_bytes);
  if (!status.ok()) return {"pool folder", kFailed, MessageOf(status)};
  return {"pool folder", kOk,
          fmt::format("{} has room for a pool of {}", Quote(path), FormatBytes(pool_bytes))};
}

Finding CheckLockedMemory() {
  rlimit locked{};
  getrlimit(RLIMIT_MEMLOCK, &locked);
  if (locked.rlim_cur == RLIM_INFINITY) return {"locked memory", kOk, "unlimited"};
  return {
      "locked memory", kOk,
      fmt::format("limited to {}, which NVIDIA's driver does not apply to the pool",
                  FormatBytes(locked.rlim_cur)),
      "should pinning fail all the same, lift it: `ulimit -l unlimited`, or LimitMEMLOCK=infinity"};
}

Finding CheckOpenFiles() {
  rlimit files{};
  getrlimit(RLIMIT_NOFILE, &files);
  const std::string detail = fmt::format("up to {}", files.rlim_max);
  if (files.rlim_max > limits::kDescriptors) return {"open files", kOk, detail};
  return {"open files", kWarning, detail + ", and CUDA virtual memory takes one for each 20 MiB",
          "raise the hard limit: `ulimit -Hn 65536`, or LimitNOFILE=65536"};
}

Finding CheckHugePages() {
  const std::string path = "/sys/kernel/mm/transparent_hugepage/enabled";
  std::string modes;
  std::getline(std::ifstream(path), modes);
  if (modes.find("[always]") != modes.npos || modes.find("[madvise]") != modes.npos) {
    return {"huge pages", kOk, "transparent huge pages are on"};
  }
  return {"huge pages", kWarning, "transparent huge pages are off, so the pool is slow to pin",
          fmt::format("run `echo madvise > {}` as root on the host", path)};
}

void AddProbe(const char* check, const std::vector<tiers::Finding>& probed,
              std::vector<Finding>& findings) {
  constexpr std::array kResults = {kOk, kWarning, kFailed};
  for (const tiers::Finding& found : probed)
    findings.push_back({check, kResults.at(found.level), found.text});
}

}  // namespace

std::vector<Finding> Examine(const config::Settings& settings) {
  std::vector<Finding> findings;
  CheckGpus(settings, findings);
  findings.insert(findings.end(),
                  {CheckSocketFolder(settings), CheckProcessHandles(), CheckMemory(settings),
                   CheckLockedMemory(), CheckOpenFiles(), CheckHugePages()});
  if (const std::string& path = settings.depot.host_pool_path; !path.empty()) {
    findings.push_back(CheckPoolFolder(path, settings.depot.host_pool_bytes));
  }
  std::vector<tiers::Finding> disk;
  for (const tiers::DiskOptions& folder : settings.depot.disk_folders()) {
    std::ranges::copy_if(tiers::Probe(folder), std::back_inserter(disk), [&](const auto& found) {
      return std::ranges::count(disk, found.text, &tiers::Finding::text) == 0;
    });
  }
  AddProbe("disk tier", disk, findings);
  if (settings.depot.has_cluster())
    AddProbe("cluster tier", tiers::Probe(settings.depot.cluster), findings);
  return findings;
}

}  // namespace kvdepot::doctor
