#include "server/tiers/cluster/session.h"

#include "common/status.h"
#include "common/text.h"

namespace kvdepot::tiers::cluster {
namespace {

constexpr int kMostHops = 8;
constexpr absl::Duration kLongestIdle = absl::Minutes(5);

std::string NameOf(const Pipeline& pipeline) { return Quote(pipeline.node()->address.ToString()); }

const char* FixFor(std::string_view error) {
  if (error.starts_with("OOM")) return "set its maxmemory-policy to allkeys-lru";
  if (error.starts_with("NOPERM")) return "grant the user the rights that docs/tiers.md lists";
  if (error.starts_with("CLUSTERDOWN")) return "unless it is failing over, repair the cluster";
  if (error.starts_with("ERR unknown command")) return kFixForUnknownCommand;
  return "see its log";
}

}  // namespace

absl::Status Session::Run(std::span<const Request> requests, OnAnswer on_answer,
                          absl::Time deadline) {
  Batch batch{requests, on_answer, deadline};
  for (const Request& request : requests) {
    batch.to_route.emplace_back(Job{&request, SlotOf(request.command.words[1])}, request.node);
  }
  bool late = absl::Now() >= deadline;
  while (!late && Step(batch)) late = absl::Now() >= deadline;
  if (late) GiveUp(batch);
  absl::erase_if(pipelines_, [idle_since = absl::Now() - kLongestIdle](const auto& entry) {
    return entry.second.last_progress() < idle_since;
  });

  if (batch.answers == requests.size()) return absl::OkStatus();
  if (!batch.refusal.ok()) {
    servers_.on_failure(batch.refusal);
    return batch.refusal;
  }
  if (!batch.fault.ok()) return batch.fault;
  return absl::DeadlineExceededError("the cluster did not answer in time");
}

absl::StatusOr<Session::Words> Session::Ask(const Request& request, absl::Time deadline) {
  Words words;
  const auto take = [&](const Answer& answer) {
    words.assign(answer.reply.items.begin(), answer.reply.items.end());
    if (words.empty()) words.emplace_back(answer.reply.text);
  };
  KVD_RETURN_IF_ERROR(Run({&request, 1}, take, deadline));
  return words;
}

void Session::Route(Batch& batch) {
  for (auto& [job, known] : std::exchange(batch.to_route, {})) {
    absl::StatusOr<std::shared_ptr<Node>> node = known;
    if (!known) node = servers_.router.Route(job.slot);
    if (node.ok() && (*node)->backoff.waiting()) node = servers_.router.last_fault();
    if (node.ok()) {
      pipelines_.try_emplace(node->get(), *node, servers_).first->second.Add(job);
    } else {
      batch.fault.Update(node.status());
    }
  }
}

bool Session::Step(Batch& batch) {
  Route(batch);
  std::vector<Pipeline*> pipelines;
  std::vector<pollfd> sockets;
  absl::Time wake = batch.deadline;
  for (auto& [node, pipeline] : pipelines_) {
    if (!pipeline.busy()) continue;
    const absl::Time patience = absl::Now() + timeout();
    const absl::Status sent = pipeline.Send(std::min(batch.deadline, patience));
    if (sent.ok()) {
      pipelines.push_back(&pipeline);
      sockets.push_back(pipeline.interest());
      wake = std::min(wake, pipeline.last_progress() + timeout());
    } else if (!absl::IsDeadlineExceeded(sent)) {
      Fail(batch, pipeline, sent);
    } else if (patience < batch.deadline) {
      Fail(batch, pipeline,
           absl::UnavailableError("cannot look up its name in time; check the DNS"));
    } else {
      return true;
    }
  }
  if (pipelines.empty()) return !batch.to_route.empty();

  const absl::Time start = absl::Now();
  const timespec pause =
      absl::ToTimespec(batch.to_route.empty() ? std::max(wake, start) - start : absl::Duration());
  if (ppoll(sockets.data(), sockets.size(), &pause, nullptr) < 0) return true;
  for (size_t i = 0; i < pipelines.size(); ++i) {
    Pipeline& pipeline = *pipelines[i];
    absl::Status status;
    if ((sockets[i].revents & ~POLLOUT) != 0) {
      status = pipeline.Receive(
          [&](const Job& job, const Reply& reply) { return Handle(batch, pipeline, job, reply); });
    } else if (sockets[i].revents == 0 && start >= pipeline.last_progress() + timeout()) {
      status = Silent();
    }
    if (!status.ok()) Fail(batch, pipeline, status);
  }
  return true;
}

absl::Status Session::Handle(Batch& batch, const Pipeline& pipeline, const Job& job,
                             const Reply& reply) {
  const std::string_view error = reply.kind == Reply::kError ? reply.text : "";
  if (error.starts_with("READONLY")) {  // Connecting again may find the new primary.
    return absl::FailedPreconditionError("it is a replica; give the address of its primary");
  }
  pipeline.node()->answers = true;
  pipeline.node()->silent_nanoseconds = 0;
  pipeline.node()->backoff.Succeed();
  if (error.starts_with("MOVED ") || error.starts_with("ASK ")) {
    return Redirect(batch, pipeline, job, error);
  }
  if (!job.request->node && !job.asking) servers_.router.Assign(job.slot, pipeline.node());
  if (reply.kind == Reply::kError && !error.starts_with("WRONGTYPE")) {
    batch.refusal.Update(absl::AbortedError(fmt::format("{} refused {}: {}; {}", NameOf(pipeline),
                                                        job.request->command.words.front(),
                                                        Quote(error), FixFor(error))));
  } else {
    ++batch.answers;
    batch.on_answer(
        {static_cast<size_t>(job.request - batch.requests.data()), reply, pipeline.node()});
  }
  return absl::OkStatus();
}

// The error reads "MOVED 3999 10.0.0.7:6379", and without a host means the sender's.
absl::Status Session::Redirect(Batch& batch, const Pipeline& pipeline, Job job,
                               std::string_view error) {
  std::string target(error.substr(error.rfind(' ') + 1));
  if (target.starts_with(':')) target.insert(0, pipeline.node()->address.host);
  KVD_ASSIGN_OR_RETURN(const Address address, Address::Parse(target));
  if (job.request->node || ++job.hops > kMostHops) {
    batch.refusal.Update(absl::AbortedError(
        NameOf(pipeline) + " and others pass a key around; if that lasts, repair the cluster"));
    return absl::OkStatus();
  }
  const std::shared_ptr<Node> node = servers_.router.NodeAt(address);
  job.asking = error.starts_with("ASK");
  batch.to_route.emplace_back(job, node);
  return absl::OkStatus();
}

void Session::Fail(Batch& batch, Pipeline& pipeline, const absl::Status& cause) {
  const absl::Status fault = Within(NameOf(pipeline), cause);
  if (servers_.router.Fail(*pipeline.node(), fault)) servers_.on_failure(fault);
  batch.fault.Update(fault);
  for (const Job& job : pipeline.Close()) {
    if (job.request->node || job.hops >= kMostHops) continue;
    batch.to_route.emplace_back(Job{job.request, job.slot, job.hops + 1}, nullptr);
  }
}

void Session::GiveUp(Batch& batch) {
  for (auto& [node, pipeline] : pipelines_) {
    if (!pipeline.busy()) continue;
    const int64_t silence = absl::ToInt64Nanoseconds(absl::Now() - pipeline.last_progress());
    const int64_t all_silence = pipeline.node()->silent_nanoseconds += silence;
    if (absl::Nanoseconds(all_silence) >= timeout()) {
      Fail(batch, pipeline, Silent());
    }
    pipeline.Close();
  }
}

absl::Status Session::Silent() const {
  return absl::UnavailableError(fmt::format(
      "no answer for {}; check the server, the network and cluster.tls, or raise the timeout",
      absl::FormatDuration(timeout())));
}

}  // namespace kvdepot::tiers::cluster
