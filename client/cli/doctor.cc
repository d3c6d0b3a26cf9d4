// kvdepot doctor: whether this machine can run the daemon, and how to fix it if not.

#include "client/cli/commands.h"
#include "client/cli/offline_report.h"
#include "client/cli/output.h"
#include "client/harness/attach.h"
#include "client/harness/paged_worker.h"
#include "client/harness/private_daemon.h"
#include "client/harness/prompt.h"
#include "common/text.h"

namespace kvdepot::cli {
namespace {

// Through a daemon of our own, so that the real one gains no object and no CUDA context.
absl::Status TryRoundTrip(harness::Backend backend) {
  KVD_ASSIGN_OR_RETURN(const auto daemon, harness::PrivateDaemon::Create(
                                              "host_pool.size: 2MiB\ngpu_pool.staging_size: 8MiB"));
  KVD_RETURN_IF_ERROR(daemon->Start());
  KVD_ASSIGN_OR_RETURN(const auto worker, harness::PagedWorker::Create(backend, {.layers = 1}, 2));
  KVD_ASSIGN_OR_RETURN(const auto client, harness::Attach(worker->Options(), daemon->socket()));
  const std::vector<Key> keys = harness::PromptKeys(/*seed=*/1, 1);
  const std::array<int64_t, 1> from = {0};
  const std::array<int64_t, 1> to = {1};
  KVD_RETURN_IF_ERROR(worker->Fill(keys, worker->SlotsOf(from)));
  KVD_RETURN_IF_ERROR(client->Store({.keys = keys, .addresses = {Blocks{from}}}).Wait().status);
  KVD_RETURN_IF_ERROR(worker->Poison());
  KVD_RETURN_IF_ERROR(client->Load({.keys = keys, .addresses = {Blocks{to}}}).Wait().status);
  return worker->Verify(keys, worker->SlotsOf(to));
}

v1::Finding CheckIpc(harness::Backend backend) {
  const bool on_gpu = backend == harness::Backend::kCuda;
  const absl::Status status = TryRoundTrip(backend);
  v1::Finding finding;
  finding.set_check(on_gpu ? "CUDA IPC" : "host IPC");
  if (status.ok()) {
    finding.set_result("ok");
    finding.set_detail("a block went to a second process and came back exact");
  } else if (absl::IsResourceExhausted(status)) {
    finding.set_result("warning");
    finding.set_detail("not tried, for lack of memory: " + MessageOf(status));
    finding.set_fix("run this again before the workers start");
  } else {
    finding.set_result("failed");
    finding.set_detail(MessageOf(status));
    finding.set_fix(on_gpu ? "see \"What CUDA IPC needs\" in docs/deployment.md"
                           : "this needs a writable /tmp, and memfd_create");
  }
  return finding;
}

// A running daemon answers for itself, since its limits and GPUs may not be ours.
absl::StatusOr<std::string> Diagnose(const std::optional<std::string>& file,
                                     const CommonOptions& common, v1::DiagnoseResponse& diagnosis) {
  KVD_ASSIGN_OR_RETURN(const client::AdminTarget target, common.Target());
  const client::Admin admin(target);
  if (!file) {
    auto answer = admin.Call(&client::Admin::Stub::Diagnose, {}, std::chrono::seconds(20));
    if (answer.ok()) {
      diagnosis = *std::move(answer);
      return "the daemon at " + admin.Where();
    }
    if (!absl::IsUnavailable(answer.status()) || !target.address.empty()) return answer.status();
  }
  std::vector<std::string> arguments;
  if (file) arguments = {"--config", *file};
  if (!common.socket.empty()) arguments.insert(arguments.end(), {"--socket", common.socket});
  KVD_RETURN_IF_ERROR(GetOfflineReport("diagnosis", arguments, diagnosis).status());
  return file
             ? "a daemon that would start here with " + Quote(*file)
             : "a daemon that would start here with the defaults; none answers at " + admin.Where();
}

absl::Status Run(const std::optional<std::string>& file, const CommonOptions& common) {
  v1::DiagnoseResponse diagnosis;
  KVD_ASSIGN_OR_RETURN(const std::string subject, Diagnose(file, common, diagnosis));
  if (common.address.empty()) {
    *diagnosis.add_findings() = CheckIpc(harness::Backend::kCpu);
    if (harness::FindGpu().ok()) *diagnosis.add_findings() = CheckIpc(harness::Backend::kCuda);
  }

  Table table({"CHECK", "RESULT", "DETAIL"});
  uint64_t failures = 0;
  for (const v1::Finding& finding : diagnosis.findings()) {
    table.Add({finding.check(), finding.result(), finding.detail()});
    if (!finding.fix().empty()) table.Add({"", "", "fix: " + finding.fix()});
    if (finding.result() == "failed") ++failures;
  }
  PrintResult(
      common.json, ToJson(diagnosis),
      fmt::format("For {}:\n\n{}\n\nWorkers must leave about {} free on each GPU that they use.",
                  subject, table.Render(), FormatBytes(diagnosis.gpu_bytes_to_leave())));
  if (failures == 0) return absl::OkStatus();
  return absl::FailedPreconditionError(Counted(failures, "check") + " failed");
}

}  // namespace

void AddDoctor(Menu& menu) {
  const auto file = std::make_shared<std::optional<std::string>>();
  menu.Add({"doctor",
            "Check the driver, GPUs, IPC, limits and tiers, and say how to fix them",
            {"doctor", "doctor --config /etc/kvdepot/kvdepot.yaml"}},
           [file](const CommonOptions& common) { return Run(*file, common); })
      .add_option("--config", *file, "Check for these settings, not for the running daemon")
      ->type_name("FILE");
}

}  // namespace kvdepot::cli
