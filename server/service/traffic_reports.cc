#include "server/service/traffic_reports.h"

#include <fmt/format.h>

#include <algorithm>

#include "common/text.h"

namespace kvdepot::service {
namespace {

using depot::kHitTierNames;
using depot::kMissReasonNames;

void AddMisses(const depot::Totals::Counts& counts,
               google::protobuf::RepeatedPtrField<v1::MissedTokens>& misses) {
  for (int reason = 0; reason < std::ssize(kMissReasonNames); ++reason) {
    v1::MissedTokens& missed = reason < misses.size() ? misses[reason] : *misses.Add();
    missed.set_reason(kMissReasonNames.at(reason));
    missed.set_tokens(missed.tokens() + counts.missed_tokens.at(reason));
  }
}

void AddHit(size_t tier, uint64_t tokens, google::protobuf::RepeatedPtrField<v1::HitTokens>& hits) {
  v1::HitTokens& hit = *hits.Add();
  hit.set_tier(kHitTierNames.at(tier));
  hit.set_tokens(tokens);
}

void AddDifferences(const depot::Profile& own, const depot::Profile& other,
                    v1::RecentLookup& message) {
  auto ours = own.options;
  auto theirs = other.options;
  for (const auto& [name, value] : theirs) ours.try_emplace(name);
  for (const auto& [name, value] : ours) {
    if (value == theirs[name]) continue;
    v1::RecentLookup::Difference& difference = *message.add_differences();
    difference.set_option(name);
    difference.set_value(value);
    difference.set_cached_value(theirs[name]);
  }
}

void Fill(const depot::LookupRecord& lookup, v1::RecentLookup& message) {
  const depot::Profile& profile = *lookup.profile;
  const uint64_t chunk = profile.chunk_tokens;
  message.set_request_id(Printable(lookup.request_id));
  message.set_tenant(profile.tenant);
  message.set_model(profile.model);
  message.set_namespace_id(HexOf(profile.name_space));
  message.set_seconds_ago(std::max<int64_t>(absl::ToInt64Seconds(absl::Now() - lookup.time), 0));
  message.set_duration_us(std::max<int64_t>(absl::ToInt64Microseconds(lookup.duration), 0));
  message.set_second_try(lookup.second_try);
  message.set_engine_tokens(lookup.first_chunk * chunk);
  message.set_lookup_tokens(lookup.chunks * chunk);
  for (size_t tier = 0; tier < lookup.hits.size(); ++tier) {
    if (lookup.hits.at(tier) > 0)
      AddHit(tier, lookup.hits.at(tier) * chunk, *message.mutable_hits());
  }
  for (const depot::Miss& miss : lookup.misses) {
    v1::MissedTokens& missed = *message.add_misses();
    missed.set_reason(kMissReasonNames.at(static_cast<size_t>(miss.reason)));
    missed.set_tokens(miss.chunks * chunk);
    if (miss.lost_at == 0) continue;
    missed.set_seconds_before(
        std::max<int64_t>(absl::ToUnixSeconds(lookup.time) - miss.lost_at, 0));
  }
  if (lookup.other) AddDifferences(profile, *lookup.other, message);
  if (const int result = lookup.load_result; result != depot::LookupRecord::kNotLoaded) {
    message.set_load(absl::StatusCodeToString(static_cast<absl::StatusCode>(result)));
    if (result == 0)
      message.set_saved_prefill_ms(static_cast<uint64_t>(lookup.prefill_seconds * 1e3));
  }
}

}  // namespace

void FillTotals(const depot::Depot::Report& report, v1::GetStatusResponse& status) {
  v1::Counters& all = *status.mutable_counters();
  AddMisses({}, *all.mutable_misses());
  for (const auto& [label, counts] : report.totals) {
    v1::ModelTotals& model = *status.add_models();
    model.set_tenant(label.first);
    model.set_model(label.second);
    model.set_lookup_tokens(counts.lookup_tokens);
    for (size_t tier = 0; tier < kHitTierNames.size(); ++tier) {
      if (tier > 0 && std::ranges::count(report.tiers, kHitTierNames.at(tier),
                                         &depot::LowerTier::Report::name) == 0) {
        continue;
      }
      AddHit(tier, counts.hit_tokens.at(tier), *model.mutable_hits());
    }
    AddMisses(counts, *model.mutable_misses());
    AddMisses(counts, *all.mutable_misses());
    model.set_saved_prefill_ms(counts.saved_microseconds / 1000);
    all.set_saved_prefill_ms(all.saved_prefill_ms() + model.saved_prefill_ms());
  }
}

std::optional<std::string> NeverHitWarning(const depot::Account& account, uint64_t pool_bytes) {
  constexpr uint64_t kManyStores = 100;
  constexpr auto kLongTime = std::chrono::minutes(10);
  const bool is_due = account.stores >= kManyStores || account.stored_bytes >= pool_bytes ||
                      account.last_store.load() - account.first_store.load() >= kLongTime;
  if (account.hit_tokens > 0 || account.loaded_bytes > 0 || account.stores <= 1 || !is_due) {
    return std::nullopt;
  }

  static_assert(depot::MissReason::kNeverSeen == depot::MissReason());
  const auto* const worst =
      std::max_element(account.missed_tokens.begin() + 1, account.missed_tokens.end());
  std::string advice =
      "if its prompts do repeat, check that keys are equal in every process and run";
  if (*worst > account.lookup_tokens / 10) {
    advice = fmt::format("its misses are often {}, which docs/troubleshooting.md explains",
                         kMissReasonNames.at(worst - account.missed_tokens.begin()));
  } else if (account.engine_has_hit) {
    return std::nullopt;
  } else if (account.lookup_tokens == 0) {
    advice = "nothing has looked it up, so check that the engine's scheduler is attached";
  }
  return fmt::format("namespace {:.8} ({}) has stored {} and never been hit; {}", HexOf(account.id),
                     Quote(account.name()), FormatBytes(account.stored_bytes), advice);
}

v1::ExplainResponse ReportLookups(std::span<const depot::Observer::Record> lookups) {
  constexpr size_t kMostShown = 20;
  v1::ExplainResponse response;
  const size_t shown = std::min(lookups.size(), kMostShown);
  response.set_earlier_lookups(lookups.size() - shown);
  for (const depot::Observer::Record& lookup : lookups.last(shown))
    Fill(*lookup, *response.add_lookups());
  return response;
}

v1::GetSizingResponse ReportSizing(const replay::Curve& curve) {
  v1::GetSizingResponse response;
  response.set_lookup_tokens(curve.lookup_tokens);
  response.set_seconds(curve.seconds);
  for (const replay::Curve::Point& point : curve.points) {
    v1::GetSizingResponse::Point& message = *response.add_points();
    message.set_pool_bytes(point.pool_bytes);
    message.set_hit_tokens(point.hit_tokens);
    message.set_holds_everything(point.holds_everything);
  }
  return response;
}

}  // namespace kvdepot::service
