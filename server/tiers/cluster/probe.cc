// Finding out whether a cluster tier would work, without writing to it.

#include "common/status.h"
#include "common/text.h"
#include "server/tiers/cluster/format.h"
#include "server/tiers/cluster/session.h"

namespace kvdepot::tiers {
namespace {

absl::StatusOr<std::string> Ask(const cluster::Servers& servers, cluster::Session& session,
                                const cluster::Request& request) {
  std::string text;
  const auto take = [&](const cluster::Session::Answer& answer) { text = answer.reply.text; };
  const absl::Time deadline = absl::Now() + 4 * absl::FromChrono(servers.options.timeout);
  KVD_RETURN_IF_ERROR(session.Run({&request, 1}, take, deadline));
  return text;
}

Finding JudgeMemory(const std::string& name, const std::string& info) {
  if (info.find("\nmaxmemory:0\r") != std::string::npos) {
    return {Finding::kWarning,
            name + " answers, but has no limit; set its maxmemory, and allkeys-lru as the policy"};
  }
  if (info.find("\nmaxmemory_policy:noeviction") != std::string::npos) {
    return {Finding::kWarning,
            name + " answers, but will refuse writes once full; set maxmemory-policy allkeys-lru"};
  }
  return {Finding::kFine, name + " answers"};
}

}  // namespace

std::vector<Finding> Probe(const ClusterOptions& options) {
  const auto created = cluster::Servers::Create(options);
  if (!created.ok()) return {{Finding::kProblem, MessageOf(created.status())}};
  cluster::Servers& servers = **created;
  cluster::Session session(servers);

  std::vector<Finding> findings;
  for (const std::shared_ptr<cluster::Node>& node : servers.router.seeds()) {
    const auto info = Ask(servers, session, {.command = {{"INFO", "memory"}}, .node = node});
    findings.push_back(info.ok() ? JudgeMemory(Quote(node->address.ToString()), *info)
                                 : Finding{Finding::kProblem, MessageOf(info.status())});
  }
  if (servers.router.answering_nodes() == 0) return findings;
  // Without an expiry, this changes nothing. It needs the version, the rights and a working
  // cluster.
  const std::string key = cluster::TokenKey(options.key_prefix, TokenId(Breadth::kEverything, {}));
  if (const auto token = Ask(servers, session, {{{"GETEX", key}}}); !token.ok()) {
    findings.push_back({Finding::kProblem, MessageOf(token.status())});
  }
  return findings;
}

}  // namespace kvdepot::tiers
