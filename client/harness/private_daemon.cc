#include "client/harness/private_daemon.h"

#include <absl/time/clock.h>

#include <csignal>
#include <fstream>

#include "client/cpp/admin.h"
#include "common/status.h"

namespace kvdepot::harness {

absl::StatusOr<std::unique_ptr<PrivateDaemon>> PrivateDaemon::Create(const std::string& settings) {
  std::string folder = "/tmp/kvdepot-XXXXXX";  // Not $TMPDIR, which may be too long for a socket.
  if (mkdtemp(folder.data()) == nullptr) return SystemError("cannot make a folder in /tmp");
  std::unique_ptr<PrivateDaemon> daemon(new PrivateDaemon(folder));
  if (!(std::ofstream(daemon->folder_ / "settings.yaml") << settings << std::flush)) {
    return SystemError("cannot write to " + folder);
  }
  return daemon;
}

PrivateDaemon::~PrivateDaemon() {
  if (process_) {
    process_->Signal(SIGTERM);
    process_->Signal(SIGCONT);
    process_->Wait(absl::Seconds(10));
  }
  process_.reset();
  std::error_code ignored;
  std::filesystem::remove_all(folder_, ignored);
}

absl::Status PrivateDaemon::Launch() {
  process_.reset();
  KVD_ASSIGN_OR_RETURN(process_, Process::Start({ProgramPath("kvdepotd"), "--socket", socket(),
                                                 "--config", folder_ / "settings.yaml"}));
  return absl::OkStatus();
}

absl::Status PrivateDaemon::Start() {
  KVD_RETURN_IF_ERROR(Launch());
  const absl::Time deadline = absl::Now() + absl::Minutes(2);
  while (absl::Now() < deadline && !process_->Wait(absl::Milliseconds(5))) {
    const absl::StatusOr<v1::GetStatusResponse> status = GetStatus();
    if (!status.ok()) continue;
    const v1::HostPoolStatus& pool = status->host_pool();
    if (status->state() == "ready" && pool.ready_bytes() == pool.capacity_bytes())
      return absl::OkStatus();
    if (!pool.error().empty()) break;
  }
  return absl::UnavailableError("kvdepotd did not become ready. It wrote:\n" + process_->errors());
}

absl::Status PrivateDaemon::AwaitPinned() const {
  for (;; absl::SleepFor(absl::Milliseconds(5))) {
    KVD_ASSIGN_OR_RETURN(const v1::GetStatusResponse status, GetStatus());
    const v1::HostPoolStatus& pool = status.host_pool();
    if (!pool.error().empty()) return absl::UnavailableError(pool.error());
    if (pool.page_locked_bytes() == pool.capacity_bytes()) return absl::OkStatus();
  }
}

absl::StatusOr<v1::GetStatusResponse> PrivateDaemon::GetStatus() const {
  return client::Admin({.socket = socket()}).Call(&client::Admin::Stub::GetStatus);
}

}  // namespace kvdepot::harness
