// kvdepot top: rates and fill, as they change.

#include <absl/time/clock.h>

#include "client/cli/commands.h"
#include "client/cli/output.h"
#include "common/status.h"
#include "common/text.h"

namespace kvdepot::cli {
namespace {

using client::Admin;

constexpr int kNamespacesShown = 15;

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
                {"model", name_space.namespace_().model()},
                {"used_bytes", name_space.used_bytes()}};
    row.update(
        Growth<v1::NamespaceStatus>{earlier[name_space.id()], name_space, seconds}.Traffic());
    frame["namespaces"].push_back(std::move(row));
  }
  return frame;
}

std::vector<std::string> WithTraffic(std::vector<std::string> cells, const Json& row) {
  const Json& hit_rate = row["hit_rate"];
  cells.insert(
      cells.end(),
      {Number(row["lookup_tokens_per_second"]),
       hit_rate.is_null() ? "-" : fmt::format("{:.1f}%", 100 * hit_rate.get<double>()),
       FormatBytes(row["loaded_bytes_per_second"]), FormatBytes(row["stored_bytes_per_second"])});
  return cells;
}

std::string Render(const Json& frame) {
  constexpr uint64_t kBar = 30;
  Table tiers({"TIER", "", ">USED", ">SIZE", ">FULL", ">READ/S", ">WRITE/S"});
  for (const Json& tier : frame["tiers"]) {
    const uint64_t used = tier["used_bytes"];
    const uint64_t size = tier["capacity_bytes"];
    std::vector<std::string> cells = {tier["name"], "", "-", "-",
                                      "-"};  // A cluster's size is unknown.
    if (size > 0) {
      cells = {tier["name"], fmt::format("[{:.<{}}]", std::string(kBar * used / size, '#'), kBar),
               FormatBytes(used), FormatBytes(size), Percent(used, size)};
    }
    cells.insert(cells.end(), {FormatBytes(tier["read_bytes_per_second"]),
                               FormatBytes(tier["written_bytes_per_second"])});
    tiers.Add(std::move(cells));
  }
  Table traffic(
      {"NAMESPACE", "TENANT", "MODEL", ">SIZE", ">TOKENS/S", ">HIT", ">LOAD/S", ">STORE/S"});
  traffic.Add(WithTraffic({"all", "", "", FormatBytes(frame["tiers"][0]["used_bytes"])}, frame));
  for (int i = 0; i < std::min<int>(kNamespacesShown, frame["namespaces"].size()); ++i) {
    const Json& row = frame["namespaces"][i];
    traffic.Add(
        WithTraffic({ShortId(row["id"]), Printable(row["tenant"].get<std::string>()),
                     Printable(row["model"].get<std::string>()), FormatBytes(row["used_bytes"])},
                    row));
  }
  return fmt::format("{}, {}; each second {} objects evicted and {} shed\n\n{}\n\n{}\n",
                     frame["state"].get<std::string>(), Counted(frame["workers"], "worker"),
                     Number(frame["evicted_objects_per_second"]),
                     Number(frame["shed_objects_per_second"]), tiers.Render(), traffic.Render());
}

absl::Status Run(const TopArguments& arguments, const Admin& admin, bool json) {
  const bool redraws = isatty(STDOUT_FILENO) != 0;
  KVD_ASSIGN_OR_RETURN(Sample before, Take(admin));
  for (uint64_t shown = 0; arguments.count == 0 || shown < arguments.count; ++shown) {
    absl::SleepFor(arguments.interval);
    KVD_ASSIGN_OR_RETURN(Sample now, Take(admin));
    const Json frame = FrameOf(before, now);
    if (json) {
      PrintJson(frame, /*one_line=*/true);
    } else {
      fmt::print("{}{}", redraws ? "\x1b[H\x1b[2J" : shown > 0 ? "\n" : "", Render(frame));
    }
    (void)std::fflush(stdout);
    before = std::move(now);
  }
  return absl::OkStatus();
}

}  // namespace

void AddTop(Menu& menu) {
  const auto arguments = std::make_shared<TopArguments>();
  CLI::App& app = menu.AddAdmin(
      {"top", "Show rates and fill, live", {"top", "top --interval 10s --count 1 --json"}},
      [arguments](const Admin& admin, bool json) { return Run(*arguments, admin, json); });
  AddDuration(app, "--interval", arguments->interval, "The time between updates");
  app.add_option("--count", arguments->count, "Stop after this many")->check(CLI::PositiveNumber);
}

}  // namespace kvdepot::cli
