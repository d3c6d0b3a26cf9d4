// kvdepot top: rates and fill, as they change.

#include <absl/strings/str_replace.h>
#include <absl/time/clock.h>

#include "client/cli/commands.h"
#include "client/cli/names.h"
#include "client/cli/output.h"
#include "client/cli/terminal.h"
#include "common/status.h"
#include "common/text.h"

namespace kvdepot::cli {
namespace {

using client::Admin;

struct TopArguments {
  absl::Duration interval = absl::Seconds(1);
  uint64_t count = 0;
};

struct Sample {
  std::chrono::steady_clock::time_point time;
  v1::GetStatusResponse status;
  v1::ListNamespacesResponse list;
};

absl::StatusOr<Sample> Take(const Admin& admin) {
  Sample sample;
  KVD_ASSIGN_OR_RETURN(sample.status, admin.Call(&Admin::Stub::GetStatus));
  sample.time = std::chrono::steady_clock::now();
  KVD_ASSIGN_OR_RETURN(sample.list, admin.Call(&Admin::Stub::ListNamespaces));
  return sample;
}

// How fast the totals of one message have grown. A total that has fallen has started again.
template <typename Totals>
struct Growth {
  using Field = uint64_t (Totals::*)() const;

  uint64_t Of(Field field) const {
    const uint64_t total = (now.*field)();
    return total >= (before.*field)() ? total - (before.*field)() : total;
  }
  uint64_t Rate(Field field) const {
    return std::llround(static_cast<double>(Of(field)) / seconds);
  }

  Json Traffic() const {
    const auto asked = static_cast<double>(Of(&Totals::lookup_tokens));
    return {{"lookup_tokens_per_second", Rate(&Totals::lookup_tokens)},
            {"hit_rate",
             asked > 0 ? Json(static_cast<double>(Of(&Totals::hit_tokens)) / asked) : Json()},
            {"loaded_bytes_per_second", Rate(&Totals::loaded_bytes)},
            {"stored_bytes_per_second", Rate(&Totals::stored_bytes)}};
  }

  const Totals& before;
  const Totals& now;
  double seconds;
};

Json FrameOf(const Sample& before, const Sample& now) {
  const double seconds = std::chrono::duration<double>(now.time - before.time).count();
  const Growth<v1::Counters> all{before.status.counters(), now.status.counters(), seconds};
  Json frame = {{"state", now.status.state()}, {"workers", now.status.holdings().workers()}};
  frame.update(all.Traffic());
  frame["evicted_objects_per_second"] = all.Rate(&v1::Counters::evicted_objects);
  frame["shed_objects_per_second"] = all.Rate(&v1::Counters::shed_objects);
  frame["saved_prefill_ms_per_second"] = all.Rate(&v1::Counters::saved_prefill_ms);
  frame["missed_tokens_per_second"] = Json::object();
  for (int i = 0; i < all.now.misses_size(); ++i) {
    const v1::MissedTokens& earlier =
        i < all.before.misses_size() ? all.before.misses(i) : v1::MissedTokens::default_instance();
    const Growth<v1::MissedTokens> missed{earlier, all.now.misses(i), seconds};
    frame["missed_tokens_per_second"][missed.now.reason()] = missed.Rate(&v1::MissedTokens::tokens);
  }
  frame["tiers"].push_back({{"name", "host"},
                            {"used_bytes", now.status.host_pool().used_bytes()},
                            {"capacity_bytes", now.status.host_pool().capacity_bytes()},
                            {"read_bytes_per_second", frame["loaded_bytes_per_second"]},
                            {"written_bytes_per_second", frame["stored_bytes_per_second"]}});
  for (int i = 0; i < now.status.tiers_size(); ++i) {
    const v1::TierStatus& tier = now.status.tiers(i);
    const Growth<v1::TierStatus> growth{
        i < before.status.tiers_size() ? before.status.tiers(i) : tier, tier, seconds};
    frame["tiers"].push_back(
        {{"name", tier.name()},
         {"used_bytes", tier.used_bytes()},
         {"capacity_bytes", tier.capacity_bytes()},
         {"read_bytes_per_second", growth.Rate(&v1::TierStatus::read_bytes)},
         {"written_bytes_per_second", growth.Rate(&v1::TierStatus::written_bytes)}});
  }

  std::map<std::string, v1::NamespaceStatus> earlier;
  for (const v1::NamespaceStatus& name_space : before.list.namespaces())
    earlier[name_space.id()] = name_space;
  frame["namespaces"] = Json::array();
  for (const v1::NamespaceStatus& name_space : now.list.namespaces()) {
    Json row = {{"id", name_space.id()},
                {"tenant", name_space.tenant()},
                {"model", NameOf(name_space)},
                {"used_bytes", name_space.used_bytes()}};
    row.update(
        Growth<v1::NamespaceStatus>{earlier[name_space.id()], name_space, seconds}.Traffic());
    frame["namespaces"].push_back(std::move(row));
  }
  return frame;
}

// "1.5G", in powers of 1024.
std::string ShortBytes(uint64_t bytes) {
  return absl::StrReplaceAll(FormatBytes(bytes), {{" ", ""}, {"iB", ""}});
}

std::vector<std::string> WithTraffic(std::vector<std::string> cells, const Json& row) {
  const Json& hit_rate = row["hit_rate"];
  cells.insert(
      cells.end(),
      {Number(row["lookup_tokens_per_second"]),
       hit_rate.is_null() ? "-" : fmt::format("{:.1f}%", 100 * hit_rate.get<double>()),
       ShortBytes(row["loaded_bytes_per_second"]), ShortBytes(row["stored_bytes_per_second"])});
  return cells;
}

std::string RenderTiers(const Json& frame) {
  constexpr uint64_t kBar = 24;
  Table tiers({"TIER", "", ">USED", ">SIZE", ">FULL", ">READ/S", ">WRITE/S"});
  for (const Json& tier : frame["tiers"]) {
    const uint64_t used = tier["used_bytes"];
    const uint64_t size = tier["capacity_bytes"];
    std::vector<std::string> cells = {tier["name"], "", "-", "-", "-"};
    if (size > 0) {  // A cluster's is unknown.
      const std::string bar(kBar * std::min(used, size) / size, '#');
      cells = {tier["name"], fmt::format("[{:.<{}}]", bar, kBar), ShortBytes(used),
               ShortBytes(size), Percent(used, size)};
    }
    cells.insert(cells.end(), {ShortBytes(tier["read_bytes_per_second"]),
                               ShortBytes(tier["written_bytes_per_second"])});
    tiers.Add(std::move(cells));
  }
  return tiers.Render();
}

// The largest reasons, as many as fit.
std::string RenderMisses(const Json& frame, size_t columns) {
  std::multimap<uint64_t, std::string, std::greater<>> by_rate;
  for (const auto& [reason, rate] : frame["missed_tokens_per_second"].items()) {
    if (rate > 0) by_rate.emplace(rate, reason);
  }
  std::string text = by_rate.empty() ? "no token missed" : "missed";
  for (const auto& [rate, reason] : by_rate) {
    const std::string part =
        fmt::format("  {} {}", Percent(rate, frame["lookup_tokens_per_second"]), reason);
    if (text.size() + part.size() <= columns) text += part;
  }
  return text;
}

std::string Render(const Json& frame, bool can_quit) {
  const ScreenSize screen = GetScreenSize();
  const std::string head = fmt::format(
      "{}, {}{}\neach second: {} objects evicted, {} shed, {} ms of prefill saved\n{}\n\n{}\n\n",
      frame["state"].get<std::string>(), Counted(frame["workers"], "worker"),
      can_quit ? "; q quits" : "", Number(frame["evicted_objects_per_second"]),
      Number(frame["shed_objects_per_second"]), Number(frame["saved_prefill_ms_per_second"]),
      RenderMisses(frame, screen.columns), RenderTiers(frame));

  Table traffic({"ID", "~TENANT", "~MODEL", ">SIZE", ">TOKENS/S", ">HIT", ">LOAD/S", ">STORE/S"});
  traffic.Add(WithTraffic({"all", "", "", ShortBytes(frame["tiers"][0]["used_bytes"])}, frame));
  size_t rows = std::ranges::count(head, '\n') + 3;
  for (const Json& row : frame["namespaces"]) {
    if (++rows > screen.rows) break;
    traffic.Add(
        WithTraffic({ShortId(row["id"]), Printable(row["tenant"].get<std::string>()),
                     Printable(row["model"].get<std::string>()), ShortBytes(row["used_bytes"])},
                    row));
  }
  return head + traffic.Render(screen.columns) + "\n";
}

absl::Status Run(const TopArguments& arguments, const Admin& admin, bool json) {
  const bool redraws = !json && isatty(STDOUT_FILENO) != 0;
  KVD_ASSIGN_OR_RETURN(Sample before, Take(admin));
  const Keyboard keyboard;
  absl::Status status;
  for (uint64_t shown = 0; arguments.count == 0 || shown < arguments.count; ++shown) {
    if (keyboard.AwaitQuit(arguments.interval)) return absl::OkStatus();
    absl::StatusOr<Sample> now = Take(admin.Reconnected());
    status = now.status();
    if (!absl::IsUnavailable(status)) KVD_RETURN_IF_ERROR(status);
    if (now.ok() && now->status.boot_id() != before.status.boot_id()) {
      before = {now->time - std::chrono::seconds(now->status.uptime_seconds() + 1)};
    }
    const Json frame = now.ok() ? FrameOf(before, *now) : Json{{"state", "unreachable"}};
    if (json) {
      PrintJson(frame, /*one_line=*/true);
    } else {
      fmt::print("{}{}",
                 redraws     ? "\x1b[H\x1b[2J"
                 : shown > 0 ? "\n"
                             : "",
                 now.ok() ? Render(frame, keyboard.is_present()) : "waiting for the daemon\n");
    }
    (void)std::fflush(stdout);
    if (now.ok()) before = *std::move(now);
  }
  return status;
}

}  // namespace

void AddTop(Menu& menu) {
  const auto arguments = std::make_shared<TopArguments>();
  CLI::App& app = menu.AddAdmin(
      {"top",
       "Show rates, fill and the reasons for misses, live",
       {"top", "top --interval 10s --count 1 --json"}},
      [arguments](const Admin& admin, bool json) { return Run(*arguments, admin, json); });
  AddDuration(app, "--interval", arguments->interval, "The time between updates");
  app.add_option("--count", arguments->count, "Stop after this many")->check(CLI::PositiveNumber);
}

}  // namespace kvdepot::cli
