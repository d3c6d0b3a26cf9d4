// kvdepot explain: what a recent request found, and why the rest of it missed.

#include <fmt/ranges.h>

#include <map>

#include "client/cli/commands.h"
#include "client/cli/names.h"
#include "client/cli/output.h"
#include "common/status.h"
#include "common/text.h"

namespace kvdepot::cli {
namespace {

struct ExplainArguments {
  std::string request_id;
  std::optional<std::string> tenant;
};

std::string CauseOf(const v1::MissedTokens& missed) {
  static const std::map<std::string_view, std::string_view> kCauses = {
      {"never_seen", "they are new, or were lost too long ago to be remembered"},
      {"evicted", "they made room for others; see `kvdepot sizing`"},
      {"declined", "a full pool preferred what it had; see `kvdepot sizing`"},
      {"shed", "there was no room for them; see the warnings of `kvdepot status`"},
      {"expired", "they were older than max_age"},
      {"purged", "an operator purged them"},
      {"tier_slow", "a lower tier was slower than recomputing, or than its timeout"},
      {"tier_down", "a lower tier failed; see `kvdepot status`"},
      {"rank_absent", "a rank of the engine was not attached; see `kvdepot workers`"},
      {"window_missing", "their KV is cached, but not the window or state at their end"},
      {"other_identity", "the prompt is cached, but under other options"},
      {"drained", "the daemon was drained; `kvdepot resume` ends that"}};
  const auto found = kCauses.find(missed.reason());
  return fmt::format(
      "{}{}: {}", missed.reason(),
      missed.has_seconds_before() ? " " + Age(missed.seconds_before()) + " earlier" : "",
      found == kCauses.end() ? "see docs/troubleshooting.md" : found->second);
}

std::string Story(const v1::RecentLookup& lookup) {
  std::string text = fmt::format(
      "request {}, {} ago, answered in {:.1f} ms{}\nmodel {}, tenant {}, namespace {}",
      lookup.request_id(), Age(lookup.seconds_ago()),
      static_cast<double>(lookup.duration_us()) / 1000,
      lookup.second_try() ? ", as a second try under former keys" : "", Printable(lookup.model()),
      Printable(lookup.tenant()), ShortId(lookup.namespace_id()));
  const auto add = [&](uint64_t tokens, const std::string& what) {
    if (tokens > 0) text += fmt::format("\n{:>9} tokens {}", Number(tokens), what);
  };
  if (!lookup.second_try()) add(lookup.engine_tokens(), "were in the engine's own cache");
  for (const v1::HitTokens& hit : lookup.hits())
    add(hit.tokens(), fmt::format("hit in the {} tier", hit.tier()));
  for (const v1::MissedTokens& missed : lookup.misses())
    add(missed.tokens(), "missed, " + CauseOf(missed));
  const auto shown = [](const std::string& value) {
    return value.empty() ? "unset" : Printable(value);
  };
  for (const v1::RecentLookup::Difference& difference : lookup.differences()) {
    text += fmt::format("\n{:>9} {} is {} here, and {} there", "", Printable(difference.option()),
                        shown(difference.value()), shown(difference.cached_value()));
  }
  if (lookup.hits().empty()) return text;
  if (lookup.load().empty()) return text + "\nThe hit has not been loaded.";
  if (lookup.load() != "OK") return text + "\nThe load of the hit failed: " + lookup.load();
  if (lookup.saved_prefill_ms() == 0) return text + "\nThe hit was loaded.";
  return text + fmt::format("\nThe hit was loaded, which saved {} ms of prefill.",
                            Number(lookup.saved_prefill_ms()));
}

absl::Status ExplainRequest(const ExplainArguments& arguments, const client::Admin& admin,
                            bool json) {
  v1::ExplainRequest request;
  request.set_request_id(arguments.request_id);
  if (arguments.tenant) {
    KVD_ASSIGN_OR_RETURN(const Names names, Names::Fetch(admin));
    KVD_RETURN_IF_ERROR(names.CheckTenant(*arguments.tenant, Names::Unknown::kRefuse));
    request.set_tenant(*arguments.tenant);
  }
  KVD_ASSIGN_OR_RETURN(const auto answer, admin.Call(&client::Admin::Stub::Explain, request));
  std::vector<std::string> stories;
  if (answer.earlier_lookups() > 0) {
    stories.push_back(
        fmt::format("{} before these fit too.", Counted(answer.earlier_lookups(), "lookup")));
  }
  for (const v1::RecentLookup& lookup : answer.lookups()) stories.push_back(Story(lookup));
  PrintResult(json, ToJson(answer), fmt::format("{}", fmt::join(stories, "\n\n")));
  return absl::OkStatus();
}

}  // namespace

void AddExplain(Menu& menu) {
  const auto arguments = std::make_shared<ExplainArguments>();
  CLI::App& app = menu.AddAdmin({"explain",
                                 "Tell what a recent request found, and why the rest missed",
                                 {"explain chatcmpl-8f3a21"}},
                                [arguments](const client::Admin& admin, bool json) {
                                  return ExplainRequest(*arguments, admin, json);
                                });
  app.add_option("request", arguments->request_id, "Its id, or a part of that")->required();
  app.add_option("--tenant", arguments->tenant, "Its tenant, if several have such a request");
}

}  // namespace kvdepot::cli
