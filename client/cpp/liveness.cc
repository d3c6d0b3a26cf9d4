#include "client/cpp/liveness.h"

namespace kvdepot::client {
namespace {

template <typename Callback>
void Probe(Calls& calls, const Link& link, std::chrono::milliseconds timeout, Callback done) {
  v1::LookupRequest empty;
  empty.set_attachment(link.attachment);
  calls.Start(*link.stub, &v1::Cache::Stub::AsyncLookup, empty, timeout, std::move(done));
}

// Returns whether any is left.
bool ForgetEndedCalls(Link& link) {
  const absl::MutexLock lock(&link.mutex);
  std::erase_if(link.watched, [](const auto& call) { return call.expired(); });
  return !link.watched.empty();
}

void CancelWatchedCalls(Link& link) {
  const absl::MutexLock lock(&link.mutex);
  for (const auto& call : std::exchange(link.watched, {})) {
    if (const auto context = call.lock()) context->TryCancel();
  }
}

// Goes on for as long as the link has watched calls. Only this removes them.
void ProbeSoon(Calls& calls, const std::shared_ptr<Link>& link, std::chrono::milliseconds timeout) {
  const auto on_answer = [&calls, link, timeout](const absl::StatusOr<v1::LookupResponse>& answer) {
    if (!absl::IsDeadlineExceeded(answer.status())) return ProbeSoon(calls, link, timeout);
    MarkStalled(calls, link);
    CancelWatchedCalls(*link);
  };
  calls.After(timeout / 4, [&calls, link, timeout, on_answer] {
    if (ForgetEndedCalls(*link)) Probe(calls, *link, timeout - timeout / 4, on_answer);
  });
}

}  // namespace

void MarkStalled(Calls& calls, const std::shared_ptr<Link>& link) {
  if (link->stalled.exchange(true)) return;
  Probe(calls, *link, std::chrono::hours(24),
        [link](const auto& /*answer*/) { link->stalled = false; });
}

void Watch(Calls& calls, const std::shared_ptr<Link>& link, std::weak_ptr<grpc::ClientContext> call,
           std::chrono::milliseconds timeout) {
  absl::ReleasableMutexLock lock(&link->mutex);
  link->watched.push_back(std::move(call));
  if (link->watched.size() > 1) return;
  lock.Release();
  ProbeSoon(calls, link, timeout);
}

}  // namespace kvdepot::client
