#include "bench/tiers/yardsticks.h"

#include <absl/strings/numbers.h>
#include <absl/strings/str_replace.h>
#include <absl/strings/str_split.h>

#include <nlohmann/json.hpp>

#include "client/harness/noise.h"
#include "common/status.h"
#include "common/text.h"
#include "server/tiers/disk/lane.h"

namespace kvdepot::bench {
namespace {

// `direction` is "read" or "write".
absl::StatusOr<double> RunFio(std::vector<std::string> command, const std::string& direction) {
  command.emplace_back(direction == "read" ? "--rw=randread" : "--rw=write");
  KVD_ASSIGN_OR_RETURN(const std::string output, RunTool(command));
  const auto report =
      nlohmann::json::parse(output.substr(std::min(output.find('{'), output.size())));
  return report.at("jobs").at(0).at(direction).at("bw_bytes").get<double>();
}

// Bytes a second of "get" or "set", in the best of several ways to drive the server.
absl::StatusOr<double> RunBenchmark(const std::string& tool, const PrivateServer& server,
                                    const TierLoad& load, const std::string& test) {
  const std::string count = std::to_string(load.records());
  double best = 0;
  for (const auto& [clients, pipeline] :
       {std::pair("1", "1"), {"1", "8"}, {"4", "1"}, {"50", "1"}}) {
    KVD_ASSIGN_OR_RETURN(const std::string table,
                         RunTool({tool, "-h", "127.0.0.1", "-p", server.port(), "-t", test, "-c",
                                  clients, "-P", pipeline, "-n", count, "-r", count, "-d",
                                  std::to_string(load.record_bytes), "--csv"}));
    // The last line starts "GET","1234.56".
    const std::vector<std::string> lines = absl::StrSplit(table, '\n', absl::SkipEmpty());
    const std::vector<std::string> cells = absl::StrSplit(lines.empty() ? "" : lines.back(), '"');
    double per_second = 0;
    if (cells.size() < 4 || !absl::SimpleAtod(cells[3], &per_second)) {
      return absl::InternalError(fmt::format("{} printed {}", Quote(tool), Quote(table)));
    }
    best = std::max(best, per_second * static_cast<double>(load.record_bytes));
  }
  return best;
}

// The tool picks keys at random, so it would miss those that its writes left out.
absl::Status FillAllKeys(PrivateServer& server, const TierLoad& load) {
  std::string value(load.record_bytes, '\0');
  harness::FillWithNoise(std::as_writable_bytes(std::span(value)), 1);
  for (uint64_t i = 0; i < load.records(); ++i) {
    KVD_RETURN_IF_ERROR(server.Call({"SET", fmt::format("key:{:012}", i), value}).status());
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Yardstick> FioYardstick(const TierLoad& load, const std::filesystem::path& folder,
                                       const std::string& mode) {
  KVD_ASSIGN_OR_RETURN(const std::string fio, FindTool({"fio"}, "fio"));
  const uint64_t block_bytes = tiers::disk::WholeBlocks(load.record_bytes);
  const uint64_t round_bytes = load.records() * block_bytes;
  // At least as much under way as the tier has.
  const uint64_t depth = std::clamp<uint64_t>(tiers::disk::Lane::kBufferBytes / block_bytes, 32,
                                              tiers::disk::IoQueue::kDepth);
  const std::vector<std::string> command = {
      "/usr/bin/env",
      "GLIBC_TUNABLES=glibc.malloc.hugetlb=1",  // Its buffers get huge pages, as the tier's do.
      fio,
      "--name=limit",
      "--filename=" + absl::StrReplaceAll((folder / "fio").string(), {{":", "\\:"}}),
      fmt::format("--size={}", round_bytes),
      fmt::format("--bs={}", block_bytes),
      mode.starts_with("io_uring") ? "--ioengine=io_uring" : "--ioengine=psync",
      mode.ends_with("direct") ? "--direct=1" : "--invalidate=0",
      fmt::format("--iodepth={}", depth),
      "--end_fsync=1",
      "--output-format=json"};
  return Yardstick{.name = "fio",
                   .write = [command] { return RunFio(command, "write"); },
                   .read = [command] { return RunFio(command, "read"); }};
}

absl::StatusOr<Yardstick> ServerYardstick(const TierLoad& load, PrivateServer& server) {
  KVD_ASSIGN_OR_RETURN(const std::string tool,
                       FindTool({"valkey-benchmark", "redis-benchmark"}, "redis-tools"));
  const auto read = [tool, load, &server]() -> absl::StatusOr<double> {
    KVD_RETURN_IF_ERROR(FillAllKeys(server, load));
    return RunBenchmark(tool, server, load, "get");
  };
  return Yardstick{
      .name = std::filesystem::path(tool).filename(),
      .write = [tool, load, &server] { return RunBenchmark(tool, server, load, "set"); },
      .read = read,
      .end_round = [&server] { return server.Call({"FLUSHALL"}).status(); }};
}

absl::StatusOr<Yardstick> OwnClientYardstick(const TierLoad& load, const PrivateStore& store) {
  const auto run = [load, &store](const char* action) {
    return store.RunOwnClient(
        {action, std::to_string(load.records()), std::to_string(load.record_bytes)});
  };
  KVD_RETURN_IF_ERROR(run("write").status());
  const auto read = [run]() -> absl::StatusOr<double> {
    KVD_ASSIGN_OR_RETURN(const std::string rate, run("read"));
    return std::stod(rate);
  };
  return Yardstick{.name = "the store's own client", .read = read};
}

}  // namespace kvdepot::bench
