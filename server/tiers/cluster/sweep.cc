#include "server/tiers/cluster/sweep.h"

#include <absl/strings/match.h>
#include <absl/strings/str_replace.h>
#include <absl/strings/str_split.h>
#include <absl/time/clock.h>

#include <cstring>

#include "common/status.h"
#include "server/tiers/cluster/format.h"

namespace kvdepot::tiers::cluster {
namespace {

absl::Time SweepStepDeadline() { return absl::Now() + absl::Seconds(30); }

absl::Status SweepKeys(Session& session, std::span<const std::string> keys, const Sweep& sweep,
                       Amount& found) {
  std::vector<Request> reads;
  for (const std::string& key : keys) {
    reads.push_back({{{"GETRANGE", key, "0", std::to_string(sizeof(PartHeader) - 1)}}});
  }
  std::vector<Request> deletions;
  const auto take = [&](const Session::Answer& answer) {
    PartHeader header;
    if (answer.reply.kind != Reply::kText || answer.reply.text.size() != sizeof header) return;
    std::memcpy(&header, answer.reply.text.data(), sizeof header);
    if (!sweep.selects(header.record.scope, header.provenance)) return;
    if (header.offset == 0) found += {1, header.record.stored_bytes};
    if (sweep.action == Sweep::kErase) deletions.push_back({{{"UNLINK", keys[answer.request]}}});
  };
  KVD_RETURN_IF_ERROR(session.Run(reads, take, SweepStepDeadline()));
  return session.Run(deletions, [](const Session::Answer& /*answer*/) {}, SweepStepDeadline());
}

}  // namespace

absl::StatusOr<std::vector<std::shared_ptr<Node>>> Primaries(Servers& servers, Session& session,
                                                             absl::Time deadline) {
  absl::StatusOr<Session::Words> info = absl::UnavailableError("");
  std::shared_ptr<Node> asked;
  for (size_t i = 0; !info.ok() && i < servers.router.seeds().size(); ++i) {
    asked = servers.router.seeds()[i];
    info = session.Ask({.command = {{"INFO", "cluster"}}, .node = asked}, deadline);
  }
  KVD_RETURN_IF_ERROR(info.status());
  if (!absl::StrContains(info->at(0), "cluster_enabled:1")) return std::vector{asked};

  KVD_ASSIGN_OR_RETURN(const Session::Words nodes,
                       session.Ask({.command = {{"CLUSTER", "NODES"}}, .node = asked}, deadline));
  std::vector<std::shared_ptr<Node>> primaries;
  for (const absl::string_view line : absl::StrSplit(nodes.at(0), '\n')) {
    // "ID HOST:PORT@BUS FLAGS", five more fields, and then its slots.
    const std::vector<std::string> fields = absl::StrSplit(line, ' ');
    if (fields.size() <= 8) continue;
    if (absl::StrContains(fields[2], "myself")) {
      primaries.push_back(asked);
      continue;
    }
    KVD_ASSIGN_OR_RETURN(const Address address,
                         Address::Parse(fields[1].substr(0, fields[1].find('@'))));
    primaries.push_back(servers.router.NodeAt(address));
  }
  return primaries;
}

absl::StatusOr<Amount> SweepValues(Servers& servers, Session& session, const Sweep& sweep) {
  const std::string pattern =
      absl::StrReplaceAll(servers.options.key_prefix,
                          {{"\\", "\\\\"}, {"*", "\\*"}, {"?", "\\?"}, {"[", "\\["}}) +
      ":1:{*";
  Amount found;
  KVD_ASSIGN_OR_RETURN(const auto primaries, Primaries(servers, session, SweepStepDeadline()));
  for (const std::shared_ptr<Node>& primary : primaries) {
    Request scan{.command = {{"SCAN", "0", "MATCH", pattern, "COUNT", "1000"}}, .node = primary};
    std::string& cursor = scan.command.words[1];
    do {
      if (!sweep.is_wanted()) return absl::CancelledError("it was cut short");
      KVD_ASSIGN_OR_RETURN(const Session::Words reply, session.Ask(scan, SweepStepDeadline()));
      cursor = reply.at(0);
      KVD_RETURN_IF_ERROR(SweepKeys(session, std::span(reply).subspan(1), sweep, found));
    } while (cursor != "0");
  }
  return found;
}

}  // namespace kvdepot::tiers::cluster
