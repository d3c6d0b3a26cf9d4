#include "server/tiers/cluster/pipeline.h"

#include "common/status.h"
#include "common/text.h"

namespace kvdepot::tiers::cluster {
namespace {

constexpr size_t kMostCommands = 1024;
constexpr uint64_t kMostExpectedBytes = kMiB;
constexpr uint64_t kMostUnsentBytes = 64 * kKiB;

}  // namespace

void Pipeline::Add(const Job& job) {
  if (!busy()) {
    // An idle connection has news only if the server has closed it, which is no fault.
    pollfd news{connection_ ? connection_->fd() : -1, POLLIN};
    if (connection_ && poll(&news, 1, 0) != 0) Close();
    last_progress_ = absl::Now();
  }
  waiting_.push_back(job);
}

absl::Status Pipeline::Connect(absl::Time deadline) {
  const ClusterOptions& options = servers_.options;
  KVD_ASSIGN_OR_RETURN(const Address address, Resolve(node_->address, servers_.resolver, deadline));
  std::optional<TlsStream> tls;
  if (const std::string& name = options.tls.server_name; servers_.tls) {
    tls.emplace(servers_.tls, name.empty() ? node_->address.host : name);
  }
  KVD_ASSIGN_OR_RETURN(connection_, Connection::Open(address, std::move(tls)));
  if (!options.password.empty() || !options.user.empty()) {
    connection_->Append(
        {{"AUTH", options.user.empty() ? "default" : options.user, options.password}});
    sent_.push_back({Sent::kLogin});
  }
  // Changing between unrelated servers could undo a purge, so several must be one cluster's.
  connection_->Append(options.addresses.size() > 1 ? Command{{"CLUSTER", "MYID"}}
                                                   : Command{{"PING"}});
  sent_.push_back({Sent::kGreeting});
  return absl::OkStatus();
}

bool Pipeline::CanSendMore() const {
  return greeted_ && !waiting_.empty() && sent_.size() < kMostCommands &&
         expected_bytes_ < kMostExpectedBytes && connection_->unsent_bytes() < kMostUnsentBytes;
}

absl::Status Pipeline::Send(absl::Time deadline) {
  if (!connection_) KVD_RETURN_IF_ERROR(Connect(deadline));
  for (; CanSendMore(); waiting_.pop_front()) {
    const Job& job = waiting_.front();
    if (job.asking) {
      connection_->Append({{"ASKING"}});
      sent_.push_back({Sent::kAsking});
    }
    connection_->Append(job.request->command);
    sent_.push_back({Sent::kJob, job});
    expected_bytes_ += job.request->reply_bytes;
  }
  KVD_ASSIGN_OR_RETURN(const bool moved, connection_->Send());
  if (moved && greeted_) last_progress_ = absl::Now();
  return absl::OkStatus();
}

absl::Status Pipeline::Receive(OnReply on_reply) {
  const auto take = [&](const Reply& reply) -> absl::Status {
    if (sent_.empty()) return absl::UnavailableError("it answered what nobody asked");
    const Sent sent = sent_.front();
    sent_.pop_front();
    if (reply.kind == Reply::kError && reply.text.starts_with("DENIED")) {
      return absl::PermissionDeniedError(
          "it is in protected mode, and so refuses other hosts; set `user default off` there, as "
          "docs/tiers.md shows");
    }
    if (sent.kind == Sent::kLogin && reply.kind == Reply::kError) {
      // Not in the server's words, which may repeat the password.
      return absl::UnauthenticatedError("it refused the login; check the user and the password");
    }
    if (sent.kind == Sent::kGreeting) return CheckGreeting(reply);
    if (sent.kind != Sent::kJob) return absl::OkStatus();
    expected_bytes_ -= sent.job.request->reply_bytes;
    return on_reply(sent.job, reply);
  };
  KVD_ASSIGN_OR_RETURN(const bool moved, connection_->Receive(take));
  if (moved) last_progress_ = absl::Now();
  return absl::OkStatus();
}

absl::Status Pipeline::CheckGreeting(const Reply& reply) {
  greeted_ = reply.kind != Reply::kError;
  if (greeted_) return absl::OkStatus();
  if (reply.text.starts_with("NOAUTH")) {
    return absl::UnauthenticatedError("it wants a password; give the cluster tier one");
  }
  if (reply.text.find("cluster support disabled") != std::string_view::npos) {
    return absl::FailedPreconditionError(
        "it is no node of a cluster; give a lone server as the only address");
  }
  if (reply.text.starts_with("ERR unknown command")) {
    return absl::FailedPreconditionError(kFixForUnknownCommand);
  }
  return absl::UnavailableError("it is not ready: " + Quote(reply.text));
}

std::deque<Job> Pipeline::Close() {
  connection_.reset();
  greeted_ = false;
  sent_.clear();
  expected_bytes_ = 0;
  return std::exchange(waiting_, {});
}

pollfd Pipeline::interest() const {
  const bool sends = connection_->has_output() || CanSendMore();
  return {connection_->fd(), static_cast<short>(sends ? POLLIN | POLLOUT : POLLIN)};
}

}  // namespace kvdepot::tiers::cluster
