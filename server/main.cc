// kvdepotd: reads its settings, serves, and reloads or stops on a signal.

#include <absl/time/clock.h>
#include <spdlog/spdlog.h>
#include <sys/stat.h>

#include <CLI/CLI.hpp>
#include <csignal>

#include "common/program.h"
#include "common/sockets.h"
#include "common/status.h"
#include "common/text.h"
#include "server/config/keys.h"
#include "server/service/logging.h"
#include "server/service/reports.h"
#include "server/service/server.h"
#include "server/service/socket_files.h"

namespace kvdepot {
namespace {

// Call it before any thread starts. Returns the signals that the daemon acts on, now blocked.
sigset_t PrepareProcess() {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGTERM);
  sigaddset(&signals, SIGINT);
  sigaddset(&signals, SIGHUP);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  (void)std::signal(SIGPIPE, SIG_IGN);

  umask(077);              // Whoever can reach the sockets can read the cache.
  AllowMostDescriptors();  // One tensor in CUDA virtual memory can come as thousands.
  return signals;
}

// Returns on a signal to stop, or with an error once the sockets are gone.
absl::Status AwaitStop(const sigset_t& signals, const service::SocketFiles& files,
                       service::Server& server) {
  constexpr timespec kCheckPeriod{.tv_sec = 1};
  while (true) {
    const int signal = sigtimedwait(&signals, nullptr, &kCheckPeriod);
    KVD_RETURN_IF_ERROR(files.CheckIntact());
    if (signal < 0) continue;
    if (signal == SIGHUP) {
      const absl::Status reloaded = server.Reload();
      if (!reloaded.ok()) spdlog::error("cannot reload the settings: {}", MessageOf(reloaded));
      continue;
    }
    spdlog::info("stopping on {}", signal == SIGTERM ? "SIGTERM" : "SIGINT");
    return absl::OkStatus();
  }
}

void FlushBeforeExit(depot::Depot& depot, std::chrono::milliseconds timeout) {
  const absl::Status flushed = depot.Flush([](const depot::Milestone& /*unused*/) { return true; },
                                           absl::Now() + absl::FromChrono(timeout));
  if (!flushed.ok()) spdlog::warn("{}", MessageOf(flushed));
}

absl::Status Serve(const config::Settings& settings, const service::SettingsReader& read_again) {
  const sigset_t signals = PrepareProcess();
  service::StartLogging(settings.log_level, settings.log_format);
  KVD_ASSIGN_OR_RETURN(auto files, service::SocketFiles::Claim(settings.socket, settings.access));
  KVD_ASSIGN_OR_RETURN(const auto depot, depot::Depot::Create(settings.depot));
  depot->Configure(settings.depot, settings.TenantLimits());
  KVD_ASSIGN_OR_RETURN(auto server, service::Server::Start(settings, read_again, *depot));
  files->Remember();
  spdlog::info("kvdepotd {} is serving at {}, with a host pool of {} and {} on each GPU in use",
               KVDEPOT_VERSION, Quote(settings.socket), FormatBytes(settings.depot.host_pool_bytes),
               FormatBytes(settings.depot.transfer.gpu_staging_bytes +
                           settings.depot.transfer.gpu_cache_bytes));

  const absl::Status lost = AwaitStop(signals, *files, *server);
  const std::chrono::milliseconds flush_timeout = server->settings()->depot.flush_timeout;
  if (!lost.ok()) {
    spdlog::error("{}", MessageOf(lost));
    depot->Close();
    FlushBeforeExit(*depot, flush_timeout);
    files.reset();
    // As gRPC shuts down, it deletes whatever is at its sockets' paths, another daemon's too.
    std::_Exit(kExitFailure);
  }
  server.reset();
  FlushBeforeExit(*depot, flush_timeout);
  return absl::OkStatus();
}

// `kvdepot` runs this where there is no daemon to ask, and so shares our code without linking it.
int PrintReport(const std::string& name, const config::Settings& settings) {
  std::cout << (name == "settings" ? service::ReportSettings(settings).SerializeAsString()
                                   : service::ReportDiagnosis(settings).SerializeAsString());
  const absl::Status fits = memory::CheckFits(settings.depot.budget(), memory::FindHostLimit());
  if (!fits.ok()) std::cerr << "on this machine, " << fits.message() << '\n';
  return 0;
}

void AddSettingFlags(CLI::App& app, config::Overrides& overrides) {
  config::Settings defaults;
  for (const config::Setting& setting : config::KeysOf(defaults)) {
    if (setting.form == config::Setting::Form::kSecret) continue;
    app.add_option_function<std::string>(
           config::FlagOf(setting.key),
           [&overrides, key = setting.key](const std::string& value) { overrides[key] = value; },
           setting.help)
        ->type_name("")
        ->default_str(setting.show())
        ->take_last()
        ->group("Settings, which override the file");
  }
}

int Main(int argc, char** argv) {
  CLI::App app("Keeps the KV cache of the inference workers on this machine.", "kvdepotd");
  std::optional<std::string> file;
  std::optional<std::string> report;
  config::Overrides overrides;
  app.add_option("--config", file, "A YAML file of settings")->type_name("FILE");
  app.add_option("--report", report)->check(CLI::IsMember({"settings", "diagnosis"}))->group("");
  app.set_version_flag("--version", KVDEPOT_VERSION);
  AddSettingFlags(app, overrides);
  app.get_formatter()->column_width(36);
  app.footer(
      "Examples:\n"
      "  kvdepotd --host-pool-size 64GiB\n"
      "  kvdepotd --config /etc/kvdepot/kvdepot.yaml --log-level debug\n\n"
      "SIGHUP makes it read its settings again, as `kvdepot reload` does.\n\n"
      "Exit codes: 0 stopped by SIGTERM or SIGINT, 1 failed, 2 bad arguments or settings,\n"
      "70 a fatal CUDA error, after which it should be started again.");
  if (const std::optional<int> code = ParseArguments(app, argc, argv)) return *code;

  const auto read = [&] { return config::ReadSettings(file, overrides); };
  const absl::StatusOr<config::Settings> settings = read();
  if (!settings.ok()) return Report(app, settings.status(), kExitUsage);
  if (report) return PrintReport(*report, *settings);
  const absl::Status status = Serve(*settings, read);
  if (!status.ok()) spdlog::error("{}", MessageOf(status));
  return status.ok() ? 0 : kExitFailure;
}

}  // namespace
}  // namespace kvdepot

int main(int argc, char** argv) { return kvdepot::RunProgram(kvdepot::Main, argc, argv); }
