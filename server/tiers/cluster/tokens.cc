#include "server/tiers/cluster/tokens.h"

#include "common/hash.h"
#include "common/status.h"
#include "server/tiers/cluster/format.h"

namespace kvdepot::tiers::cluster {
namespace {

using Tokens = absl::flat_hash_map<Key, std::optional<Key>>;

void Ignore(const Session::Answer& /*answer*/) {}

Request SetToken(const Servers& servers, const Key& id, const Key& token) {
  return {{{"SET", TokenKey(servers.options.key_prefix, id), std::string(BytesOf(token)), "PX",
            servers.expiry()}}};
}

// Looks for the tokens that are unset. Returns the commands that would make those still missing.
absl::StatusOr<std::vector<Request>> Fetch(const Servers& servers, Session& session, Tokens& tokens,
                                           absl::Time deadline) {
  std::vector<Key> ids;
  std::vector<Request> requests;
  for (const auto& [id, token] : tokens) {
    if (token) continue;
    ids.push_back(id);
    requests.push_back(
        {{{"GETEX", TokenKey(servers.options.key_prefix, id), "PX", servers.expiry()}}});
  }
  std::vector<Request> repairs;
  const auto take = [&](const Session::Answer& answer) {
    const Key& id = ids[answer.request];
    if (answer.reply.kind == Reply::kText && answer.reply.text.size() == sizeof(Key)) {
      std::ranges::copy(answer.reply.text, tokens[id].emplace().begin());
      return;
    }
    repairs.push_back(SetToken(servers, id, NumberedToken(0)));
    // Of several daemons that miss a token, the first wins. Anything else in its place just goes.
    if (answer.reply.kind == Reply::kNil) repairs.back().command.words.emplace_back("NX");
  };
  KVD_RETURN_IF_ERROR(session.Run(requests, take, deadline));
  return repairs;
}

absl::Status AwaitReplicas(const Servers& servers, Session& session,
                           const std::shared_ptr<Node>& primary, absl::Time deadline) {
  int64_t replicas = 0;
  const auto count = [&](const Session::Answer& answer) {
    const std::string_view text = answer.reply.text;
    for (size_t at = 0; (at = text.find("state=online", at)) != text.npos; ++at) ++replicas;
  };
  const Request info{.command = {{"INFO", "replication"}}, .node = primary};
  KVD_RETURN_IF_ERROR(session.Run({&info, 1}, count, deadline));
  if (replicas == 0) return absl::OkStatus();

  // A server is silent while it waits, so it waits in turns well within the timeout.
  const std::string turn = std::to_string(servers.options.timeout.count() / 4 + 1);
  const Request wait{.command = {{"WAIT", std::to_string(replicas), turn}}, .node = primary};
  int64_t confirmed = 0;
  const auto take = [&](const Session::Answer& answer) { confirmed = answer.reply.number; };
  for (int turns = 0; turns < 16 && confirmed < replicas; ++turns) {
    KVD_RETURN_IF_ERROR(session.Run({&wait, 1}, take, deadline));
  }
  if (confirmed >= replicas) return absl::OkStatus();
  return absl::UnavailableError(fmt::format("only {} of {} have it", confirmed, replicas));
}

}  // namespace

absl::StatusOr<std::vector<Lineage>> FetchLineages(const Servers& servers, Session& session,
                                                   std::span<const Scope> scopes,
                                                   absl::Time deadline) {
  Tokens tokens = {{TokenId(Breadth::kEverything, {}), std::nullopt}};
  for (const Scope& scope : scopes) {
    for (const Breadth breadth : kBreadths) tokens[TokenId(breadth, scope)];
  }
  KVD_ASSIGN_OR_RETURN(std::vector<Request> repairs, Fetch(servers, session, tokens, deadline));
  if (!repairs.empty()) {
    KVD_RETURN_IF_ERROR(session.Run(repairs, Ignore, deadline));
    KVD_ASSIGN_OR_RETURN(repairs, Fetch(servers, session, tokens, deadline));
  }
  if (!repairs.empty()) {
    return absl::UnavailableError("the cluster drops new keys at once; give it more memory");
  }
  std::vector<Lineage> lineages;
  for (const Scope& scope : scopes) {
    lineages.push_back(LineageFrom(scope, [&](const Key& id) { return *tokens.at(id); }));
  }
  return lineages;
}

absl::Status RenewToken(const Servers& servers, Session& session, const Key& id,
                        absl::Time deadline) {
  std::shared_ptr<Node> primary;
  const auto note = [&](const Session::Answer& answer) { primary = answer.node; };
  Request request = SetToken(servers, id, RandomKey());
  absl::Status status = session.Run({&request, 1}, note, deadline);
  if (absl::IsAborted(status)) {  // Even a full server can lose a key, which is as good.
    request = {{{"UNLINK", TokenKey(servers.options.key_prefix, id)}}};
    status = session.Run({&request, 1}, note, deadline);
  }
  KVD_RETURN_IF_ERROR(status);
  return Within("a failover could undo the purge (check the replicas, and purge again)",
                AwaitReplicas(servers, session, primary, deadline));
}

}  // namespace kvdepot::tiers::cluster
