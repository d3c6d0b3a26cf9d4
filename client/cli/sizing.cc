// kvdepot sizing, trace and replay: what a pool of another size would hit.

#include <absl/time/clock.h>

#include "client/cli/commands.h"
#include "client/cli/names.h"
#include "client/cli/output.h"
#include "common/status.h"
#include "common/text.h"
#include "server/replay/command.h"

namespace kvdepot::cli {
namespace {

using client::Admin;

absl::Status ShowSizing(const Admin& admin, bool json) {
  constexpr uint64_t kBar = 40;
  KVD_ASSIGN_OR_RETURN(const auto sizing,
                       admin.Call(&Admin::Stub::GetSizing, {}, std::chrono::minutes(5)));
  KVD_ASSIGN_OR_RETURN(const auto status, admin.Call(&Admin::Stub::GetStatus));
  if (sizing.points().empty()) {
    return absl::FailedPreconditionError(
        "the daemon has seen too few lookups; send it traffic first");
  }
  Table table({">POOL", ">HIT", "", ""});
  for (const v1::GetSizingResponse::Point& point : sizing.points()) {
    const char* remark = point.holds_everything() ? "never full" : "";
    if (point.pool_bytes() == status.host_pool().capacity_bytes()) remark = "now";
    const std::string bar(kBar * point.hit_tokens() / sizing.lookup_tokens(), '#');
    table.Add({FormatBytes(point.pool_bytes()), Percent(point.hit_tokens(), sizing.lookup_tokens()),
               fmt::format("[{:.<{}}]", bar, kBar), remark});
  }
  PrintResult(
      json, ToJson(sizing),
      fmt::format(
          "The host pool's hit rate for the last {} of traffic ({}), from a cold start:\n\n{}",
          Age(sizing.seconds()), Counted(sizing.lookup_tokens(), "token"), table.Render()));
  return absl::OkStatus();
}

struct TraceArguments {
  NameArguments names;
  absl::Duration duration;
  uint64_t count = UINT64_MAX;
};

absl::Status RecordTrace(const TraceArguments& arguments, const Admin& admin) {
  KVD_ASSIGN_OR_RETURN(NamespaceFilter filter, NamespaceFilter::Create(admin, arguments.names));
  uint64_t recorded = 0;
  uint64_t lost = 0;
  absl::Status written;
  const auto record = [&](const v1::WatchRequestsResponse& batch) {
    lost += batch.lost_requests();
    for (const v1::WatchRequestsResponse::Request& request : batch.requests()) {
      if (recorded == arguments.count || !filter.Passes(request.namespace_id())) continue;
      PrintJson({{"timestamp", request.time_ms()},
                 {"input_length", uint64_t{request.chunk_tokens()} * request.chunk_ids_size()},
                 {"block_tokens", request.chunk_tokens()},
                 {"hash_ids", request.chunk_ids()}},
                /*one_line=*/true);
      ++recorded;
    }
    if (std::fflush(stdout) != 0) written = SystemError("cannot write the trace");
    return written.ok() && recorded < arguments.count;
  };
  std::optional<std::chrono::milliseconds> timeout;
  if (arguments.duration > absl::ZeroDuration())
    timeout = absl::ToChronoMilliseconds(arguments.duration);
  const absl::Status status = admin.Stream(&Admin::Stub::WatchRequests, {}, record, timeout);
  fmt::print(stderr, "Recorded {}.\n", Counted(recorded, "request"));
  if (!absl::IsDeadlineExceeded(status)) KVD_RETURN_IF_ERROR(status);
  if (lost == 0) return written;
  return absl::DataLossError(
      fmt::format("the trace lacks {}, which came faster than it was written; write it to a file",
                  Counted(lost, "request")));
}

}  // namespace

void AddSizing(Menu& menu) {
  menu.AddAdmin(
      {"sizing", "Plot the hit rate that the recent traffic would get in other pools", {"sizing"}},
      ShowSizing);

  const auto arguments = std::make_shared<TraceArguments>();
  CLI::App& trace = menu.AddAdmin(
      {"trace", "Record anonymous requests, for replay", {"trace --duration 1h > trace.jsonl"}},
      [arguments](const Admin& admin, bool /*json*/) { return RecordTrace(*arguments, admin); });
  arguments->names.AddTo(trace);
  AddDuration(trace, "--duration", arguments->duration, "Stop after this long");
  trace.add_option("--count", arguments->count, "Stop after this many")->check(CLI::PositiveNumber);

  const auto run = std::make_shared<std::function<absl::Status(bool)>>();
  *run = replay::AddOptions(
      menu.Add({"replay", replay::kSummary, {"replay trace.jsonl --block-size 8MiB"}},
               [run](const CommonOptions& common) { return (*run)(common.json); }));
}

}  // namespace kvdepot::cli
