// kvdepot-bench cluster: the cluster tier beside the server's own benchmark.

#include "bench/commands.h"
#include "bench/tiers/yardsticks.h"
#include "common/status.h"

namespace kvdepot::bench {
namespace {

absl::Status RunCluster(const TierLoad& load) {
  KVD_ASSIGN_OR_RETURN(const auto server, PrivateServer::Start());
  KVD_ASSIGN_OR_RETURN(const auto tier, tiers::OpenCluster({.addresses = {server->address()},
                                                            .timeout = std::chrono::seconds(30)}));
  KVD_ASSIGN_OR_RETURN(const Yardstick yardstick, ServerYardstick(load, *server));
  return CompareTier(load, *tier, yardstick);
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
