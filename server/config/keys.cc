#include "server/config/keys.h"

#include <absl/strings/ascii.h>
#include <absl/strings/numbers.h>

#include "common/status.h"
#include "common/text.h"

namespace kvdepot::config {
namespace {

absl::Status SetBytes(const std::string& value, uint64_t least, uint64_t& setting) {
  KVD_ASSIGN_OR_RETURN(setting, ParseBytes(value));
  if (setting >= least) return absl::OkStatus();
  return InvalidArgument("{} is only {}; give at least {}, with its unit", Quote(value),
                         FormatBytes(setting), FormatBytes(least));
}

absl::Status SetSocket(const std::string& value, Settings& settings) {
  if (value.empty() || value.find('\0') != std::string::npos) {
    return InvalidArgument("{} is not a path", Quote(value));
  }
  settings.socket = value;
  return UnixAddress(DescriptorSocketPath(value)).status();
}

absl::Status AddReservedGpu(const std::string& value, Settings& settings) {
  if (value != "all" && !value.starts_with("GPU-")) {
    return InvalidArgument("{} is not a GPU; give a UUID from `nvidia-smi -L`, or all",
                           Quote(value));
  }
  settings.reserved_gpus.push_back(value);
  return absl::OkStatus();
}

absl::Status SetLeaseTime(const std::string& value, Settings& settings) {
  KVD_ASSIGN_OR_RETURN(const absl::Duration time, ParseDuration(value));
  if (time < absl::Milliseconds(1) || time > absl::Hours(1)) {
    return InvalidArgument("{} is out of range; give from 1ms to 1h", Quote(value));
  }
  settings.depot.lease_time = absl::ToChronoMilliseconds(time);
  return absl::OkStatus();
}

absl::Status SetPath(const std::string& value, Settings& settings) {
  const std::map<std::string, transfer::Path> paths = {{"auto", transfer::Path::kAuto},
                                                       {"direct", transfer::Path::kDirect},
                                                       {"staged", transfer::Path::kStaged}};
  const auto path = paths.find(absl::AsciiStrToLower(value));
  if (path == paths.end()) return InvalidArgument("{} is not auto, direct or staged", Quote(value));
  settings.depot.transfer.path = path->second;
  return absl::OkStatus();
}

absl::Status SetCpuThreads(const std::string& value, Settings& settings) {
  uint32_t& threads = settings.depot.transfer.cpu_threads;
  if (absl::SimpleAtoi(value, &threads) && threads >= 1 && threads <= 256) return absl::OkStatus();
  return InvalidArgument("{} is not a whole number from 1 to 256", Quote(value));
}

}  // namespace

const std::map<std::string, SettingKey>& SettingKeys() {
  static const std::map<std::string, SettingKey> kKeys = {
      {"socket", {SetSocket}},
      {"host_pool.size", {[](const std::string& value, Settings& settings) {
         return SetBytes(value, kMiB, settings.depot.host_pool_bytes);
       }}},
      {"host_pool.segment_size", {[](const std::string& value, Settings& settings) {
         uint64_t& bytes = settings.depot.host_segment_bytes;
         absl::Status status = SetBytes(value, 2 * kMiB, bytes);
         bytes -= bytes % (2 * kMiB);
         return status;
       }}},
      {"gpu_pool.size", {[](const std::string& value, Settings& settings) {
         return SetBytes(value, 8 * kMiB, settings.depot.transfer.gpu_pool_bytes);
       }}},
      {"gpu_pool.reserve", {.apply = AddReservedGpu, .takes_list = true}},
      {"lease_time", {SetLeaseTime}},
      {"transfer.path", {SetPath}},
      {"transfer.cpu_threads", {SetCpuThreads}},
  };
  return kKeys;
}

}  // namespace kvdepot::config
