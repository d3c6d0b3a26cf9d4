#include "common/status.h"
#include "server/tiers/cluster/format.h"
#include "server/tiers/cluster/notes.h"
#include "server/tiers/cluster/sweep.h"
#include "server/tiers/cluster/tokens.h"
#include "server/tiers/helper/helper_tier.h"
#include "server/tiers/meter.h"
#include "server/tiers/pool.h"

namespace kvdepot::tiers {
namespace cluster {
namespace {

constexpr size_t kSessions = 8;

// Records on Valkey or Redis. Each call has a session to itself, so a long write delays no read.
class ClusterTier final : public Tier {
 public:
  explicit ClusterTier(std::unique_ptr<Servers> servers) : servers_(std::move(servers)) {
    servers_->on_failure = [this](const absl::Status& error) { meter_.CountFailure(error); };
    for (size_t i = 0; i < kSessions; ++i) sessions_.Add(std::make_unique<Session>(*servers_));
  }

  absl::StatusOr<std::vector<Lineage>> LineagesOf(std::span<const Scope> scopes,
                                                  absl::Time deadline) override {
    std::vector<Lineage> lineages;
    KVD_RETURN_IF_ERROR(WithSession(deadline, [&](Session& session) -> absl::Status {
      KVD_ASSIGN_OR_RETURN(lineages, FetchLineages(*servers_, session, scopes, deadline));
      return absl::OkStatus();
    }));
    return lineages;
  }

  std::vector<bool> Contains(std::span<const Record> records, absl::Time deadline) override;
  std::vector<bool> Read(std::span<const Record> records, absl::Time deadline) override;
  std::vector<Outcome> Write(std::span<const Record> records, WriteMode mode,
                             absl::Time deadline) override;

  absl::Status Purge(Breadth breadth, const Scope& scope, absl::Time deadline) override {
    return WithSession(deadline, [&](Session& session) {
      return RenewToken(*servers_, session, TokenId(breadth, scope), deadline);
    });
  }

  absl::StatusOr<Amount> Run(const Sweep& sweep) override {
    if (sweep.action == Sweep::kDrop) return Amount();
    Session session(*servers_);  // Its own, since it may need it for minutes.
    return SweepValues(*servers_, session, sweep);
  }

  absl::StatusOr<std::vector<std::string>> ReadNote(const std::string& name,
                                                    absl::Time deadline) override {
    std::vector<std::string> copies;
    KVD_RETURN_IF_ERROR(WithSession(deadline, [&](Session& session) -> absl::Status {
      KVD_ASSIGN_OR_RETURN(std::optional<std::string> text, notes_.Read(session, name, deadline));
      if (text) copies.push_back(*std::move(text));
      return absl::OkStatus();
    }));
    return copies;
  }

  absl::Status WriteNote(const std::string& name, const std::string& text,
                         absl::Time deadline) override {
    return WithSession(
        deadline, [&](Session& session) { return notes_.Write(session, name, text, deadline); });
  }

  Report GetReport() const override {
    Report report = meter_.GetReport();
    const size_t answering = servers_->router.answering_nodes();
    report.mode = fmt::format("{} {} answering", answering, answering == 1 ? "server" : "servers");
    report.reachable = answering > 0;
    return report;
  }

 private:
  absl::Status WithSession(absl::Time deadline, absl::FunctionRef<absl::Status(Session&)> work) {
    const Pool<Session>::Loan session = sessions_.Borrow(deadline);
    absl::Status status =
        session ? work(*session) : absl::DeadlineExceededError("other calls kept the cluster busy");
    if (absl::IsDeadlineExceeded(status)) meter_.CountLateCall();
    return status;
  }

  absl::Status Ask(std::span<const Part> parts, absl::FunctionRef<Request(const Part&)> request_for,
                   absl::FunctionRef<void(const Part&, const Reply&)> take, absl::Time deadline) {
    if (parts.empty()) return absl::OkStatus();
    std::vector<Request> requests;
    for (const Part& part : parts) requests.push_back(request_for(part));
    const auto pass_on = [&](const Session::Answer& got) { take(parts[got.request], got.reply); };
    return WithSession(deadline,
                       [&](Session& session) { return session.Run(requests, pass_on, deadline); });
  }

  const std::unique_ptr<Servers> servers_;
  Notes notes_{*servers_};
  Meter meter_{"cluster"};
  Backoff write_backoff_;  // For servers that are up, but take no writes.
  Pool<Session> sessions_;
};

std::vector<bool> ClusterTier::Contains(std::span<const Record> records, absl::Time deadline) {
  std::vector<bool> found(records.size());
  std::vector<uint64_t> found_bytes(records.size());
  const auto exists = [](const Part& part) { return Request{{{"EXISTS", part.key}}}; };
  const auto take = [&](const Part& part, const Reply& reply) {
    if (reply.number == 1) found_bytes[part.record] += part.bytes;
    found[part.record] = found_bytes[part.record] == records[part.record].bytes;
  };
  Ask(PartsOf(servers_->options.key_prefix, records), exists, take, deadline).IgnoreError();
  return found;
}

std::vector<bool> ClusterTier::Read(std::span<const Record> records, absl::Time deadline) {
  std::vector<Part> parts = PartsOf(servers_->options.key_prefix, records);
  std::vector<Assembly> assemblies(records.begin(), records.end());
  const auto get = [&](const Part& part) {
    return Request{{{"GETEX", part.key, "PX", servers_->expiry()}}, part.bytes};
  };
  const auto take = [&](const Part& part, const Reply& reply) {
    if (reply.kind != Reply::kNil)
      assemblies[part.record].Add(part, std::as_bytes(std::span(reply.text)));
  };
  Ask(parts, get, take, deadline).IgnoreError();

  std::erase_if(parts, [&](const Part& part) { return !assemblies[part.record].is_useless(); });
  const auto unlink = [](const Part& part) { return Request{{{"UNLINK", part.key}}}; };
  const auto ignore = [](const Part&, const Reply&) {};
  Ask(parts, unlink, ignore, deadline).IgnoreError();
  return CountReads(records, assemblies, meter_);
}

std::vector<Outcome> ClusterTier::Write(std::span<const Record> records, WriteMode /*mode*/,
                                        absl::Time deadline) {
  std::vector outcomes(records.size(), Outcome::kFailed);
  if (write_backoff_.waiting()) return outcomes;
  std::vector<Part> parts = PartsOf(servers_->options.key_prefix, records);

  // Renewing what is there finds what is missing, and where it belongs, before any bytes move.
  std::vector<uint64_t> present_bytes(records.size());
  std::vector<std::optional<uint64_t>> checksums(records.size());
  std::vector<bool> is_missing(records.size());
  const auto renew = [&](const Part& part) {
    return Request{{{"PEXPIRE", part.key, servers_->expiry()}}};
  };
  const auto note_presence = [&](const Part& part, const Reply& reply) {
    if (reply.number != 1) {
      is_missing[part.record] = true;
      return;
    }
    present_bytes[part.record] += part.bytes;
    if (present_bytes[part.record] == records[part.record].bytes) {
      outcomes[part.record] = Outcome::kPresent;
    }
  };
  Ask(parts, renew, note_presence, deadline).IgnoreError();
  for (size_t i = 0; i < records.size(); ++i) {
    if (is_missing[i]) checksums[i] = ChecksumOf(records[i], deadline);
  }
  std::erase_if(parts, [&](const Part& part) { return !checksums[part.record]; });

  std::vector<uint64_t> written_bytes(records.size());
  const auto set = [&](const Part& part) {
    const Record& record = records[part.record];
    return Request{
        {{"PSETEX", part.key, servers_->expiry()},
         ValueBytes(record, part.bytes),
         std::bind_front(WriteValue, std::cref(record), part.offset, *checksums[part.record])}};
  };
  const auto note_written = [&](const Part& part, const Reply& /*reply*/) {
    written_bytes[part.record] += part.bytes;
    if (written_bytes[part.record] < records[part.record].bytes) return;
    outcomes[part.record] = Outcome::kWritten;
    meter_.CountWritten(records[part.record].bytes);
  };
  const absl::Status status = Ask(parts, set, note_written, deadline);
  if (std::ranges::count(outcomes, Outcome::kWritten) > 0) {
    write_backoff_.Succeed();
  } else if (absl::IsAborted(status)) {
    write_backoff_.Fail();
  }
  return outcomes;
}

}  // namespace
}  // namespace cluster

bool IsConnectionRefused(const absl::Status& error) {
  // hiredis reports the cause of a failed connection only as text.
  return error.message().find(std::generic_category().message(ECONNREFUSED)) != std::string::npos;
}

uint64_t MemoryFor(const ClusterOptions& options) {
  if (!options.helper.empty()) return helper::MemoryBytes();
  constexpr uint64_t kBytesPerConnection = 4 * kMiB;
  return options.addresses.size() * cluster::kSessions * kBytesPerConnection;
}

absl::StatusOr<std::unique_ptr<Tier>> OpenCluster(const ClusterOptions& options) {
  if (!options.helper.empty()) return helper::Open(options);
  KVD_ASSIGN_OR_RETURN(auto servers, cluster::Servers::Create(options));
  return std::make_unique<cluster::ClusterTier>(std::move(servers));
}

}  // namespace kvdepot::tiers
