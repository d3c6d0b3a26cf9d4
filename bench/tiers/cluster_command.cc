// kvdepot-bench cluster: the cluster tier beside the server's own benchmark.

#include <absl/strings/numbers.h>
#include <absl/strings/str_split.h>

#include "bench/commands.h"
#include "bench/tiers/private_server.h"
#include "bench/tiers/trial.h"
#include "client/harness/noise.h"
#include "common/status.h"
#include "common/text.h"

namespace kvdepot::bench {
namespace {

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

absl::Status RunCluster(const TierLoad& load) {
  KVD_ASSIGN_OR_RETURN(const std::string tool,
                       FindTool({"valkey-benchmark", "redis-benchmark"}, "redis-tools"));
  KVD_ASSIGN_OR_RETURN(const auto server, PrivateServer::Start());
  KVD_ASSIGN_OR_RETURN(const auto tier, tiers::OpenCluster({.addresses = {server->address()},
                                                            .timeout = std::chrono::seconds(30)}));
  const auto read = [&]() -> absl::StatusOr<double> {
    KVD_RETURN_IF_ERROR(FillAllKeys(*server, load));
    return RunBenchmark(tool, *server, load, "get");
  };
  return CompareTier(load, *tier,
                     {.name = std::filesystem::path(tool).filename(),
                      .write = [&] { return RunBenchmark(tool, *server, load, "set"); },
                      .read = read,
                      .end_round = [&] { return server->Call({"FLUSHALL"}).status(); }});
}

}  // namespace

Command AddCluster(CLI::App& parent) {
  const auto load = std::make_shared<TierLoad>();
  CLI::App* const app = parent.add_subcommand(
      "cluster", "Time the cluster tier on a private server, beside the server's own benchmark");
  load->AddOptions(*app);
  return {app, [load] { return RunCluster(*load); }};
}

}  // namespace kvdepot::bench
