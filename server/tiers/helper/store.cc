#include "server/tiers/helper/store.h"

#include <deque>

#include "common/status.h"
#include "server/tiers/helper/link.h"

namespace kvdepot::tiers::helper {
namespace {

using Stub = v1::TierHelper::Stub;

constexpr size_t kKeysInCall = 1024;
// Less than a slot, so that the helper moves one call's bytes while the daemon copies another's.
constexpr uint64_t kBytesInCall = 8 * kMiB;
constexpr size_t kCallsAtOnce = 4;
constexpr const char* kSenseless = "its answer makes no sense; restart it, and check its version";

static_assert(Store::kLargestValue == Link::kLargeSlotBytes);

// How many of the leading ranges go into one call, and their size.
std::pair<size_t, uint64_t> NextBatch(std::span<const Store::Range> ranges) {
  size_t count = 1;
  uint64_t bytes = ranges.front().bytes;
  while (count < std::min(ranges.size(), kKeysInCall) &&
         bytes + ranges[count].bytes <= kBytesInCall) {
    bytes += ranges[count++].bytes;
  }
  return {count, bytes};
}

template <typename Request>
Request WithKeys(std::span<const std::string> keys, size_t first) {
  Request request;
  for (const std::string& key : keys.subspan(first, std::min(kKeysInCall, keys.size() - first))) {
    request.add_keys(key);
  }
  return request;
}

size_t AnswersIn(const v1::GetValuesResponse& response) { return response.bytes_size(); }
size_t AnswersIn(const v1::PutValuesResponse& response) { return response.results_size(); }

}  // namespace

uint64_t BufferBytes() { return Link::kBufferBytes; }

Store::Store(const ClusterOptions& options, Meter& meter)
    : prefix_(options.key_prefix),
      meter_(meter),
      link_(std::make_unique<Link>(options.helper, record_prefix(), meter)) {}

Store::~Store() = default;

std::string Store::KeyOfPart(const Key& record_id, uint64_t part) const {
  return fmt::format("{}{}-{}", record_prefix(), HexOf(record_id), part);
}

template <typename Method, typename Request>
auto Store::Ask(Method method, Request request, absl::Time deadline) {
  using Call = decltype(link_->Start(method, request, nullptr));
  using Result = absl::StatusOr<decltype(Call()->response)>;
  Pool<Link::Slot>::Loan slot = absl::Now() < deadline ? link_->Borrow(0, deadline) : nullptr;
  if (!slot) return Result(Late());
  const Call call = link_->Start(method, std::move(request), std::move(slot));
  if (!call->ended.WaitForNotificationWithDeadline(deadline)) return Result(Late());
  return call->status.ok() ? Result(call->response) : Result(call->status);
}

template <typename Method, typename Request, typename Finish>
absl::Status Store::Transfer(Method method, const Request& common, std::span<const Range> ranges,
                             Fill prepare, Finish finish, absl::Time deadline) {
  // With each call, the end of its ranges.
  std::deque<std::pair<decltype(link_->Start(method, common, nullptr)), size_t>> calls;
  absl::Status status;
  for (size_t started = 0, finished = 0; finished < ranges.size();) {
    if (absl::Now() >= deadline) return Late();
    if (started < ranges.size() && calls.size() < kCallsAtOnce) {
      const auto [count, bytes] = NextBatch(ranges.subspan(started));
      if (auto slot = link_->Borrow(bytes, calls.empty() ? deadline : absl::InfinitePast())) {
        Request request = common;
        for (uint64_t at = 0; const Range& range : ranges.subspan(started, count)) {
          v1::ValueRange& message = *request.add_ranges();
          message.set_key(range.key);
          message.set_offset(range.offset);
          message.set_bytes(range.bytes);
          message.set_buffer_offset(slot->offset + at);
          message.set_is_whole(range.is_whole);
          prepare(started++, slot->bytes.subspan(at, range.bytes));
          at += range.bytes;
        }
        calls.emplace_back(link_->Start(method, std::move(request), std::move(slot)), started);
        continue;
      }
    }
    if (calls.empty()) return Late();
    const auto [call, end] = std::move(calls.front());
    calls.pop_front();
    if (!call->ended.WaitForNotificationWithDeadline(deadline)) return Late();
    KVD_RETURN_IF_ERROR(call->status);
    if (AnswersIn(call->response) != end - finished) return Fail(kSenseless);
    if (!call->response.fault().empty()) {
      status = absl::AbortedError(WordsOfHelper(call->response.fault()));
      meter_.CountFailure(status);
    }
    std::span<std::byte> bytes = call->slot->bytes;
    for (int answer = 0; finished < end; ++finished, ++answer) {
      finish(finished, bytes.first(ranges[finished].bytes), call->response, answer);
      bytes = bytes.subspan(ranges[finished].bytes);
    }
  }
  return status;
}

absl::StatusOr<Store::Description> Store::Describe(absl::Time deadline) {
  if (!link_->description()) {
    KVD_RETURN_IF_ERROR(Ask(&Stub::Exists, v1::ExistsRequest(), deadline).status());
  }
  return description().value_or(Description());
}

std::optional<Store::Description> Store::description() const {
  const std::optional<v1::DescribeStoreResponse> told = link_->description();
  if (!told) return std::nullopt;
  Description description{WordsOfHelper(told->name()), told->wants_packs(),
                          absl::Milliseconds(std::clamp<uint32_t>(told->answer_ms(), 100, 5000))};
  std::ranges::transform(told->warnings(), std::back_inserter(description.warnings), WordsOfHelper);
  return description;
}

bool Store::wants_packs() const { return link_->wants_packs(); }

bool Store::reachable() const { return link_->reachable(); }

absl::StatusOr<std::vector<bool>> Store::Exists(std::span<const std::string> keys,
                                                absl::Time deadline) {
  std::vector<bool> found;
  while (found.size() < keys.size()) {
    const auto request = WithKeys<v1::ExistsRequest>(keys, found.size());
    KVD_ASSIGN_OR_RETURN(const v1::ExistsResponse response, Ask(&Stub::Exists, request, deadline));
    if (response.exists_size() != request.keys_size()) return Fail(kSenseless);
    found.insert(found.end(), response.exists().begin(), response.exists().end());
  }
  return found;
}

absl::Status Store::Get(std::span<const Range> ranges, Take take, absl::Time deadline) {
  const auto finish = [&](size_t range, std::span<const std::byte> bytes,
                          const v1::GetValuesResponse& response, int answer) {
    const int64_t copied = response.bytes(answer);
    if (copied >= 0) take(range, bytes.first(std::min<size_t>(copied, bytes.size())));
  };
  const auto nothing = [](size_t /*range*/, std::span<std::byte> /*bytes*/) {};
  return Transfer(&Stub::Get, v1::GetValuesRequest(), ranges, nothing, finish, deadline);
}

absl::Status Store::Put(std::span<const Range> values, PutOptions options, Fill fill,
                        OnStored on_stored, absl::Time deadline) {
  using Response = v1::PutValuesResponse;
  v1::PutValuesRequest common;
  common.set_replace(options.replace);
  common.set_keep(options.keep);
  size_t stored = 0;
  const auto finish = [&](size_t value, std::span<const std::byte> /*bytes*/,
                          const Response& response, int answer) {
    const bool was_present =
        response.results(answer) == Response::RESULT_PRESENT && !options.replace;
    if (!was_present && response.results(answer) != Response::RESULT_WRITTEN) return;
    ++stored;
    on_stored(value, was_present);
  };
  KVD_RETURN_IF_ERROR(Transfer(&Stub::Put, common, values, fill, finish, deadline));
  return stored == values.size() ? absl::OkStatus() : Fail(kSenseless);
}

absl::Status Store::Delete(std::span<const std::string> keys, absl::Time deadline) {
  for (size_t first = 0; first < keys.size(); first += kKeysInCall) {
    KVD_RETURN_IF_ERROR(
        Ask(&Stub::Delete, WithKeys<v1::DeleteValuesRequest>(keys, first), deadline).status());
  }
  return absl::OkStatus();
}

absl::StatusOr<Store::Page> Store::ListRecords(const std::string& page_token, absl::Time deadline) {
  v1::ListKeysRequest request;
  request.set_prefix(record_prefix());
  request.set_page_token(page_token);
  KVD_ASSIGN_OR_RETURN(const v1::ListKeysResponse response, Ask(&Stub::List, request, deadline));
  const auto is_of_a_record = [&](const std::string& key) {
    return key.starts_with(request.prefix());
  };
  if (!std::ranges::all_of(response.keys(), is_of_a_record) ||
      (!page_token.empty() && response.next_page_token() == page_token)) {
    return Fail(kSenseless);
  }
  return Page{{response.keys().begin(), response.keys().end()}, response.next_page_token()};
}

absl::Status Store::Fail(const std::string& cause) {
  return link_->Fail(absl::UnavailableError(cause));
}

absl::Status Store::Late() {
  meter_.CountLateCall();
  return absl::DeadlineExceededError("the helper did not answer in time");
}

}  // namespace kvdepot::tiers::helper
