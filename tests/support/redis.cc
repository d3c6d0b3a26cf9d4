#include "tests/support/redis.h"

#include <absl/strings/match.h>
#include <absl/strings/str_split.h>

#include <algorithm>
#include <set>

#include "tests/support/programs.h"

namespace kvdepot::test {
namespace {

std::string Ask(PrivateServer& server, const PrivateServer::Words& command) {
  return Must(server.Call(command)).at(0);
}

std::string IdOf(PrivateServer& server) { return Ask(server, {"CLUSTER", "MYID"}); }

// The line of CLUSTER NODES in which `viewer` describes `subject`, if it knows it.
std::string ViewOf(PrivateServer& viewer, PrivateServer& subject) {
  const std::string id = IdOf(subject);
  const std::string nodes = Ask(viewer, {"CLUSTER", "NODES"});
  for (const absl::string_view line : absl::StrSplit(nodes, '\n')) {
    if (absl::StartsWith(line, id)) return std::string(line);
  }
  return "";
}

void Await(const std::string& what, const std::function<bool()>& holds) {
  const auto holds_after_a_pause = [&] {
    absl::SleepFor(absl::Milliseconds(20));
    return holds();
  };
  if (!Eventually(holds_after_a_pause, absl::Minutes(1))) throw std::runtime_error("no " + what);
}

std::unique_ptr<PrivateServer> StartNode() {
  return StartServer({"--cluster-enabled", "yes", "--cluster-node-timeout", "1500",
                      "--cluster-require-full-coverage", "no", "--cluster-allow-replica-migration",
                      "no", "--cluster-replica-validity-factor", "0", "--repl-diskless-sync-delay",
                      "0"});
}

}  // namespace

std::unique_ptr<PrivateServer> StartTlsServer(const std::filesystem::path& folder,
                                              bool verifies_clients) {
  MakeSecrets(folder);
  return StartServer({"--tls-cert-file", folder / "tls.crt", "--tls-key-file", folder / "tls.key",
                      "--tls-ca-cert-file", folder / "ca.crt", "--tls-auth-clients",
                      verifies_clients ? "yes" : "no"});
}

PrivateCluster::PrivateCluster() {
  std::vector<PrivateServer*> all;
  for (size_t shard = 0; shard < kShards; ++shard) {
    all.push_back(primaries_.emplace_back(StartNode()).get());
    all.push_back(replicas_.emplace_back(StartNode()).get());
    Ask(primary(shard), {"CLUSTER", "ADDSLOTSRANGE", std::to_string(shard * 16384 / kShards),
                         std::to_string((shard + 1) * 16384 / kShards - 1)});
  }
  for (size_t i = 0; i < all.size(); ++i) {
    Ask(*all[i], {"CLUSTER", "SET-CONFIG-EPOCH", std::to_string(i + 1)});
    for (size_t j = 0; j < i; ++j) {
      Ask(*all[i], {"CLUSTER", "MEET", "127.0.0.1", all[j]->port(), all[j]->bus_port()});
    }
  }
  for (size_t shard = 0; shard < kShards; ++shard) {
    const std::string id = IdOf(primary(shard));
    Await("meeting", [&] { return replica(shard).Call({"CLUSTER", "REPLICATE", id}).ok(); });
  }
  Await("cluster", [this] { return IsSettled(); });
}

bool PrivateCluster::IsSettled() {
  const auto agrees = [this](const std::unique_ptr<PrivateServer>& viewer) {
    if (!viewer) return true;
    for (size_t shard = 0; shard < kShards; ++shard) {
      if (!absl::StrContains(ViewOf(*viewer, primary(shard)), "master")) return false;
      if (!replicas_[shard]) continue;
      if (!absl::StrContains(ViewOf(*viewer, replica(shard)), "slave")) return false;
      if (!absl::StrContains(Must(primary(shard).Info("slave0")), "state=online")) return false;
    }
    const std::string info = Ask(*viewer, {"CLUSTER", "INFO"});
    return absl::StrContains(info, "state:ok") && absl::StrContains(info, "slots_ok:16384");
  };
  return std::ranges::all_of(primaries_, agrees) && std::ranges::all_of(replicas_, agrees);
}

std::vector<std::string> PrivateCluster::addresses() const {
  std::vector<std::string> addresses;
  addresses.reserve(primaries_.size());
  for (const auto& server : primaries_) addresses.push_back(server->address());
  return addresses;
}

void PrivateCluster::Reshard(size_t from, size_t to, const std::function<void()>& halfway) {
  PrivateServer& source = primary(from);
  PrivateServer& target = primary(to);
  const auto migrate = [&](const std::string& key) {
    Ask(source, {"MIGRATE", "127.0.0.1", target.port(), key, "0", "60000", "REPLACE"});
  };
  const PrivateServer::Words keys = Must(source.Call({"KEYS", "*"}));
  std::set<std::string> slots;
  for (const std::string& key : keys) slots.insert(Ask(source, {"CLUSTER", "KEYSLOT", key}));
  for (const std::string& slot : slots) {
    Ask(target, {"CLUSTER", "SETSLOT", slot, "IMPORTING", IdOf(source)});
    Ask(source, {"CLUSTER", "SETSLOT", slot, "MIGRATING", IdOf(target)});
  }
  for (size_t i = 0; i < keys.size(); i += 2) migrate(keys[i]);
  halfway();
  for (const std::string& slot : slots) {
    const PrivateServer::Words left =
        Must(source.Call({"CLUSTER", "GETKEYSINSLOT", slot, "1000000"}));
    std::ranges::for_each(left, migrate);
    Ask(target, {"CLUSTER", "SETSLOT", slot, "NODE", IdOf(target)});
    Ask(source, {"CLUSTER", "SETSLOT", slot, "NODE", IdOf(target)});
  }
}

void PrivateCluster::KillPrimary(size_t shard) {
  const int64_t written = std::stoll(Must(primary(shard).Info("master_repl_offset")));
  Await("replication",
        [&] { return std::stoll(Must(replica(shard).Info("slave_repl_offset"))) >= written; });
  primary(shard).Kill();
}

void PrivateCluster::AwaitFailover(size_t shard) {
  primaries_.at(shard) = std::move(replicas_.at(shard));
  Await("failover", [this] { return IsSettled(); });
}

}  // namespace kvdepot::test
