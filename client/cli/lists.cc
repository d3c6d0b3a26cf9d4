// kvdepot workers, namespaces and events.

#include "client/cli/lists.h"

#include <absl/strings/escaping.h>
#include <fmt/ranges.h>

#include "client/cli/commands.h"
#include "client/cli/names.h"
#include "client/cli/output.h"
#include "common/status.h"
#include "common/text.h"

namespace kvdepot::cli {
namespace {

using client::Admin;

absl::Status ListWorkers(const Admin& admin, bool json) {
  KVD_ASSIGN_OR_RETURN(const auto list, admin.Call(&Admin::Stub::ListWorkers));
  Table table({">ID", "TENANT", "MODEL", "INSTANCE", "RANK", "DEVICE", ">PID", ">AGE", ">MAPPED",
               ">LOADED", ">STORED", ">PENDING"});
  for (const v1::Worker& worker : list.workers()) {
    const std::string device = worker.gpu_uuid().empty() ? "host" : worker.gpu_uuid().substr(0, 12);
    table.Add({std::to_string(worker.id()), Printable(worker.tenant()), Printable(worker.model()),
               worker.instance().empty() ? "-" : Printable(worker.instance()),
               worker.has_rank() ? std::to_string(worker.rank()) : "scheduler",
               worker.has_rank() ? device : "-",
               worker.has_pid() ? std::to_string(worker.pid()) : "-",
               Age(worker.attached_seconds()), FormatBytes(worker.mapped_bytes()),
               FormatBytes(worker.loaded_bytes()), FormatBytes(worker.stored_bytes()),
               Number(worker.pending_transfers())});
  }
  PrintResult(json, ToJson(list),
              list.workers().empty() ? "No worker is attached." : table.Render());
  return absl::OkStatus();
}

absl::Status ListNamespaces(const Admin& admin, bool json) {
  KVD_ASSIGN_OR_RETURN(const auto list, admin.Call(&Admin::Stub::ListNamespaces));
  PrintResult(json, ToJson(list),
              list.namespaces().empty() ? "No namespace has workers or objects." : TableOf(list));
  return absl::OkStatus();
}

void PrintEvent(const v1::Event& event) {
  fmt::print("{:<8} namespace {} shard {} group {}", WordFor(v1::Event::Kind_Name(event.kind())),
             ShortId(event.namespace_id()), event.shard(), event.transfer_group());
  if (!event.key().empty()) {
    fmt::print(" chunk {} key {}", event.position(), absl::BytesToHexString(event.key()));
  }
  fmt::print("\n");
}

struct EventArguments {
  NameArguments names;
  std::vector<std::string> kinds;  // Empty for all.
  bool cached = false;
  uint64_t count = UINT64_MAX;
};

absl::Status WatchEvents(EventArguments arguments, const Admin& admin, bool json) {
  v1::WatchEventsRequest request;
  KVD_ASSIGN_OR_RETURN(NamespaceFilter filter, NamespaceFilter::Create(admin, arguments.names));
  const auto is_wanted = [&](const v1::Event& event) {
    const std::string kind = WordFor(v1::Event::Kind_Name(event.kind()));
    return (arguments.kinds.empty() || std::ranges::count(arguments.kinds, kind) > 0) &&
           filter.Passes(event.namespace_id());
  };
  request.set_include_cached(arguments.cached);
  return admin.Stream(&Admin::Stub::WatchEvents, request,
                      [&](const v1::WatchEventsResponse& batch) {
                        if (const uint64_t lost = batch.lost_events(); lost > 0) {
                          json ? PrintJson({{"lost_events", lost}}, /*one_line=*/true)
                               : fmt::print("lost     {}\n", Counted(lost, "event"));
                        }
                        for (const v1::Event& event : batch.events()) {
                          if (!is_wanted(event)) continue;
                          json ? PrintJson(ToJson(event), /*one_line=*/true) : PrintEvent(event);
                          if (--arguments.count == 0) return false;
                        }
                        return std::fflush(stdout) == 0;
                      });
}

}  // namespace

std::string TableOf(const v1::ListNamespacesResponse& list) {
  constexpr size_t kCommitHash = 12;
  Table table({"ID", "TENANT", "MODEL", "REVISION", ">WORKERS", ">OBJECTS", ">SIZE", ">PINNED",
               ">STORED", ">HIT", ">IDLE", "ALSO IN"});
  for (const v1::NamespaceStatus& status : list.namespaces()) {
    const v1::Namespace& name_space = status.namespace_();
    const bool never_hit =
        status.hit_tokens() + status.loaded_bytes() == 0 && status.stored_bytes() > 0;
    std::vector<std::string> tiers;
    if (status.disk_bytes() > 0)
      tiers.push_back(fmt::format("disk ({})", FormatBytes(status.disk_bytes())));
    if (status.in_cluster()) tiers.emplace_back("cluster");
    const auto known = [](const std::string& name) { return name.empty() ? "?" : Printable(name); };
    table.Add({ShortId(status.id()), known(status.tenant()), known(NameOf(status)),
               known(name_space.revision().substr(0, kCommitHash)), Number(status.workers()),
               Number(status.objects()), FormatBytes(status.used_bytes()),
               FormatBytes(status.pinned_bytes()), FormatBytes(status.stored_bytes()),
               never_hit ? "never" : Percent(status.hit_tokens(), status.lookup_tokens()),
               Age(status.idle_seconds()), fmt::format("{}", fmt::join(tiers, ", "))});
  }
  return table.Render();
}

void AddLists(Menu& menu) {
  menu.AddAdmin({"workers", "List the attached ranks and schedulers", {"workers"}}, ListWorkers);
  menu.AddAdmin(
      {"namespaces", "List the cached models, with their sizes and hit rates", {"namespaces"}},
      ListNamespaces);
  const auto arguments = std::make_shared<EventArguments>();
  CLI::App& events = menu.AddAdmin(
      {"events",
       "Follow what is stored and evicted",
       {"events", "events --tenant chat --kind evicted", "events --cached --json"}},
      [arguments](const Admin& admin, bool json) { return WatchEvents(*arguments, admin, json); });
  arguments->names.AddTo(events);
  events.add_option("--kind", arguments->kinds, "Only these kinds")
      ->delimiter(',')
      ->allow_extra_args(false)
      ->check(CLI::IsMember({"stored", "evicted", "purged"}));
  events.add_flag("--cached", arguments->cached, "Begin with what is cached already");
  events.add_option("--count", arguments->count, "Stop after this many")
      ->check(CLI::PositiveNumber);
}

}  // namespace kvdepot::cli
