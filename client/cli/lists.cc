// kvdepot workers, namespaces and events.

#include "client/cli/lists.h"

#include <absl/strings/escaping.h>

#include "client/cli/commands.h"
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
  bool cached = false;
  uint64_t count = UINT64_MAX;
};

absl::Status WatchEvents(EventArguments arguments, const Admin& admin, bool json) {
  v1::WatchEventsRequest request;
  request.set_include_cached(arguments.cached);
  return admin.Stream(&Admin::Stub::WatchEvents, request,
                      [&](const v1::WatchEventsResponse& batch) {
                        if (const uint64_t lost = batch.lost_events(); lost > 0) {
                          json ? PrintJson({{"lost_events", lost}}, /*one_line=*/true)
                               : fmt::print("lost     {}\n", Counted(lost, "event"));
                        }
                        for (const v1::Event& event : batch.events()) {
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
               ">STORED", ">HIT", ">IDLE"});
  for (const v1::NamespaceStatus& status : list.namespaces()) {
    const v1::Namespace& name_space = status.namespace_();
    const bool never_hit =
        status.hit_tokens() + status.loaded_bytes() == 0 && status.stored_bytes() > 0;
    table.Add({ShortId(status.id()), Printable(status.tenant()), Printable(name_space.model()),
               Printable(name_space.revision().substr(0, kCommitHash)), Number(status.workers()),
               Number(status.objects()), FormatBytes(status.used_bytes()),
               FormatBytes(status.pinned_bytes()), FormatBytes(status.stored_bytes()),
               never_hit ? "never" : Percent(status.hit_tokens(), status.lookup_tokens()),
               Age(status.idle_seconds())});
  }
  return table.Render();
}

void AddLists(Menu& menu) {
  menu.AddAdmin({"workers", "List the attached ranks and schedulers", {"workers"}}, ListWorkers);
  menu.AddAdmin({"namespaces", "List the models that are cached, and how well", {"namespaces"}},
                ListNamespaces);
  const auto arguments = std::make_shared<EventArguments>();
  CLI::App& events = menu.AddAdmin(
      {"events", "Follow what is stored and evicted", {"events", "events --cached --json"}},
      [arguments](const Admin& admin, bool json) { return WatchEvents(*arguments, admin, json); });
  events.add_flag("--cached", arguments->cached, "Begin with what is cached already");
  events.add_option("--count", arguments->count, "Stop after this many")
      ->check(CLI::PositiveNumber);
}

}  // namespace kvdepot::cli
