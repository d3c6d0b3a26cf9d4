// Finding out whether a cluster tier would work and keep its promises, without writing to it.

#include <absl/strings/match.h>
#include <absl/strings/str_split.h>
#include <absl/time/clock.h>

#include <algorithm>

#include "common/status.h"
#include "common/text.h"
#include "server/tiers/cluster/format.h"
#include "server/tiers/cluster/sweep.h"
#include "server/tiers/helper/helper_tier.h"

namespace kvdepot::tiers {
namespace cluster {
namespace {

// The rest of the line of INFO that starts with this name.
std::string InfoField(const std::string& info, const std::string& name) {
  const size_t line = info.find("\n" + name + ":");
  if (line == std::string::npos) return "";
  const size_t start = line + name.size() + 2;
  return info.substr(start, info.find('\r', start) - start);
}

class Inspection {
 public:
  explicit Inspection(Servers& servers) : servers_(servers), session_(servers) {}

  std::vector<Finding> Run() {
    for (const std::shared_ptr<Node>& seed : servers_.router.seeds()) Add(seed);
    InspectAdded();
    if (servers_.router.answering_nodes() == 0 || has_sentinel_) return findings_;

    // Without an expiry, this changes nothing. It needs the version, the rights and a working
    // cluster.
    if (const auto token = session_.Ask(ReadOfAToken(), Deadline()); !token.ok()) {
      findings_.push_back({Finding::kProblem, MessageOf(token.status())});
    }
    const auto primaries = Primaries(servers_, session_, Deadline());
    if (primaries.ok()) std::ranges::for_each(*primaries, std::bind_front(&Inspection::Add, this));
    InspectAdded();
    if (const absl::Status status = TrySweep(primaries); !status.ok()) {
      findings_.push_back(
          {Finding::kWarning, "`purge --erase` and `--dry-run` would fail: " + MessageOf(status)});
    }
    return findings_;
  }

 private:
  absl::Time Deadline() const {
    return absl::Now() + 4 * absl::FromChrono(servers_.options.timeout);
  }

  Request ReadOfAToken() const {
    return {{{"GETEX", TokenKey(servers_.options.key_prefix, TokenId(Breadth::kEverything, {}))}}};
  }

  absl::StatusOr<Session::Words> AskNode(const std::shared_ptr<Node>& node, Session::Words words) {
    return session_.Ask({.command = {std::move(words)}, .node = node}, Deadline());
  }

  absl::Status TrySweep(const absl::StatusOr<std::vector<std::shared_ptr<Node>>>& primaries) {
    KVD_RETURN_IF_ERROR(primaries.status());
    for (const std::shared_ptr<Node>& primary : *primaries) {
      KVD_RETURN_IF_ERROR(AskNode(primary, {"SCAN", "0", "COUNT", "1"}).status());
    }
    const std::string key = ReadOfAToken().command.words[1];
    return session_.Ask({{{"GETRANGE", key, "0", "0"}}}, Deadline()).status();
  }

  void Add(const std::shared_ptr<Node>& node) {
    const auto name_of = [](const std::shared_ptr<Node>& each) { return each->address.ToString(); };
    if (std::ranges::count(nodes_, name_of(node), name_of) == 0) nodes_.push_back(node);
  }

  void InspectAdded() {
    while (inspected_ < nodes_.size()) {
      const std::shared_ptr<Node> node = nodes_[inspected_++];
      const auto info = AskNode(node, {"INFO", "default"});
      if (!info.ok()) {
        const bool is_seed = inspected_ <= servers_.router.seeds().size();
        findings_.push_back(
            {is_seed ? Finding::kProblem : Finding::kWarning, MessageOf(info.status())});
        continue;
      }
      name_ = Quote(node->address.ToString());
      if (absl::StrContains(info->at(0), "_mode:sentinel")) {
        findings_.push_back({Finding::kProblem, name_ + ": " + kFixForUnknownCommand});
        has_sentinel_ = true;
        continue;
      }
      const size_t before = findings_.size();
      CheckMemory(info->at(0));
      CheckPersistence(node, info->at(0));
      CheckLogin(node);
      if (findings_.size() == before) findings_.push_back({Finding::kFine, name_ + " answers"});
      AddReplicas(info->at(0));
    }
  }

  void Warn(const std::string& text) {
    findings_.push_back({Finding::kWarning, name_ + " answers, but " + text});
  }

  void CheckMemory(const std::string& info) {
    const std::string policy = InfoField(info, "maxmemory_policy");
    if (InfoField(info, "maxmemory") == "0") {
      Warn("has no limit; set its maxmemory, and allkeys-lru as the policy");
    } else if (policy == "noeviction") {
      Warn("will refuse writes once full; set maxmemory-policy allkeys-lru");
    } else if (!policy.ends_with("-lru") && !policy.ends_with("-lfu")) {
      Warn(
          fmt::format("under {} it may evict the purge tokens, which empties the cluster; set "
                      "maxmemory-policy allkeys-lru",
                      Printable(policy)));
    }
  }

  // A server that restarts from a file also restores what has been purged since.
  void CheckPersistence(const std::shared_ptr<Node>& node, const std::string& info) {
    const auto warn = [this](const char* file, const char* fix) {
      Warn(fmt::format("after a restart, {} would bring purged data back; {}", file, fix));
    };
    if (InfoField(info, "aof_enabled") == "1") warn("its append-only file", "set appendonly no");
    const auto save = AskNode(node, {"CONFIG", "GET", "save"});
    const auto deletes = AskNode(node, {"CONFIG", "GET", "rdb-del-sync-files"});
    if (!save.ok() || !deletes.ok()) {
      return Warn(
          "does not show its settings; grant +config|get, or see for yourself that it has "
          "save \"\" and rdb-del-sync-files yes");
    }
    if (!save->back().empty()) warn("its snapshot", "set save \"\", and delete its dump.rdb");
    if (deletes->back() != "yes") {
      warn("the dump.rdb of a replica's full sync",
           "set rdb-del-sync-files yes, and delete any that it has");
    }
  }

  // A server that wants a password from us may still let anybody in as its default user.
  void CheckLogin(const std::shared_ptr<Node>& node) {
    if (servers_.options.password.empty()) {
      if (node->address.host.starts_with("127.") || node->address.host == "localhost") return;
      return Warn("wants no password, so anybody can read and plant KV; add a user with one");
    }
    const auto anonymous = Servers::Create({.addresses = {node->address.ToString()},
                                            .timeout = servers_.options.timeout,
                                            .tls = servers_.options.tls});
    if (anonymous.ok() && Session(**anonymous).Ask({{{"PING", "-"}}}, Deadline()).ok()) {
      Warn("also lets anybody in without a password; set `user default off`");
    }
  }

  void AddReplicas(const std::string& info) {
    for (int i = 0;; ++i) {
      // "ip=10.0.0.7,port=6379,state=online,..."
      const std::vector<std::string> parts =
          absl::StrSplit(InfoField(info, fmt::format("slave{}", i)), absl::ByAnyChar("=,"));
      if (parts.size() < 4) return;
      const auto address = Address::Parse(parts[1] + ":" + parts[3]);
      // The router must not learn of a replica, or it would send keys there.
      if (address.ok()) Add(std::make_shared<Node>(*address));
    }
  }

  Servers& servers_;
  Session session_;
  std::vector<std::shared_ptr<Node>> nodes_;  // The seeds first.
  size_t inspected_ = 0;
  bool has_sentinel_ = false;
  std::string name_;  // Of the one that is being inspected.
  std::vector<Finding> findings_;
};

}  // namespace
}  // namespace cluster

std::vector<Finding> Probe(const ClusterOptions& options) {
  if (!options.helper.empty()) return helper::Probe(options);
  const auto servers = cluster::Servers::Create(options);
  if (!servers.ok()) return {{Finding::kProblem, MessageOf(servers.status())}};
  return cluster::Inspection(**servers).Run();
}

}  // namespace kvdepot::tiers
