// kvdepotd: reads its settings, serves, and stops cleanly on a signal.

#include <spdlog/sinks/stdout_color_sinks.h>
#include <spdlog/spdlog.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include <CLI/CLI.hpp>
#include <csignal>

#include "common/program.h"
#include "common/status.h"
#include "common/text.h"
#include "server/config/keys.h"
#include "server/service/server.h"
#include "server/service/socket_files.h"

namespace kvdepot {
namespace {

// Call it before any thread starts. Returns the signals that stop the daemon, now blocked.
sigset_t PrepareProcess() {
  sigset_t stop_signals;
  sigemptyset(&stop_signals);
  sigaddset(&stop_signals, SIGTERM);
  sigaddset(&stop_signals, SIGINT);
  pthread_sigmask(SIG_BLOCK, &stop_signals, nullptr);
  (void)std::signal(SIGPIPE, SIG_IGN);

  umask(077);  // Whoever can reach the sockets can read the cache.
  // One tensor in CUDA virtual memory can come as thousands of descriptors.
  if (rlimit files{}; getrlimit(RLIMIT_NOFILE, &files) == 0) {
    files.rlim_cur = files.rlim_max;
    setrlimit(RLIMIT_NOFILE, &files);
  }
  spdlog::set_default_logger(spdlog::stderr_color_mt("kvdepotd"));
  spdlog::set_pattern("%Y-%m-%d %T.%e %^%l%$ %v");
  return stop_signals;
}

absl::Status Serve(const config::Settings& settings) {
  const sigset_t stop_signals = PrepareProcess();
  KVD_ASSIGN_OR_RETURN(const auto files, service::SocketFiles::Claim(settings.socket));
  KVD_ASSIGN_OR_RETURN(const auto depot, depot::Depot::Create(settings.depot));
  KVD_ASSIGN_OR_RETURN(const auto server, service::Server::Start(settings.socket, *depot));
  spdlog::info("kvdepotd {} is serving at {}, with a host pool of {} and {} on each GPU in use",
               KVDEPOT_VERSION, Quote(settings.socket), FormatBytes(settings.depot.host_pool_bytes),
               FormatBytes(settings.depot.transfer.gpu_pool_bytes));
  KVD_RETURN_IF_ERROR(Within("gpu_pool.reserve", depot->devices().Reserve(settings.reserved_gpus)));

  int signal = 0;
  sigwait(&stop_signals, &signal);
  spdlog::info("stopping on {}", signal == SIGTERM ? "SIGTERM" : "SIGINT");
  return absl::OkStatus();
}

absl::StatusOr<config::Settings> SettingsOf(const std::optional<std::string>& file,
                                            const std::optional<std::string>& socket) {
  config::Settings settings;
  if (file) {
    KVD_ASSIGN_OR_RETURN(settings, config::ReadSettings(*file));
  }
  if (socket) {
    KVD_RETURN_IF_ERROR(
        Within("--socket", config::SettingKeys().at("socket").apply(*socket, settings)));
  }
  return settings;
}

int Main(int argc, char** argv) {
  const config::Settings defaults;
  CLI::App app("Keeps the KV cache of the inference workers on this machine.", "kvdepotd");
  std::optional<std::string> file;
  std::optional<std::string> socket;
  app.add_option("--config", file, "A YAML file of settings")->type_name("FILE");
  app.add_option("--socket", socket, "Where to listen (default " + defaults.socket + ")")
      ->type_name("PATH");
  app.set_version_flag("--version", KVDEPOT_VERSION);
  app.footer(fmt::format("By default it takes {} of host memory, and {} on each GPU in use.",
                         FormatBytes(defaults.depot.host_pool_bytes),
                         FormatBytes(defaults.depot.transfer.gpu_pool_bytes)));
  if (const std::optional<int> code = ParseArguments(app, argc, argv)) return *code;

  const absl::StatusOr<config::Settings> settings = SettingsOf(file, socket);
  if (!settings.ok()) return Report(app, settings.status(), kExitUsage);
  return Report(app, Serve(*settings));
}

}  // namespace
}  // namespace kvdepot

int main(int argc, char** argv) { return kvdepot::RunProgram(kvdepot::Main, argc, argv); }
