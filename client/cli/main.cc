// kvdepot: the operator's command.

#include "client/cli/commands.h"
#include "common/status.h"
#include "common/text.h"
#include "proto/grpc_log.h"

namespace kvdepot::cli {

CLI::App& Menu::Add(const Entry& entry, Run run) {
  CLI::App& parent = entry.parent != nullptr ? *entry.parent : app_;
  CLI::App& command = *parent.add_subcommand(entry.name, entry.summary);
  std::string footer = "Examples:\n";
  for (const std::string& example : entry.examples) footer += "  kvdepot " + example + "\n";
  command.footer(footer + "\n`kvdepot --help` has the options that all commands take.");
  commands_.push_back({&command, [this, run = std::move(run)] { return run(common_); }});
  return command;
}

CLI::App& Menu::AddAdmin(const Entry& entry, RunOnDaemon run) {
  return Add(entry, [run = std::move(run)](const CommonOptions& common) -> absl::Status {
    KVD_ASSIGN_OR_RETURN(client::AdminTarget target, common.Target());
    return common.WithOtherPlaces(run(client::Admin(std::move(target)), common.json));
  });
}

void AddDuration(CLI::App& command, const std::string& name, absl::Duration& variable,
                 const std::string& help) {
  const auto read = [name, &variable](const std::string& text) {
    const absl::StatusOr<absl::Duration> duration = ParseDuration(text);
    if (!duration.ok()) throw CLI::ValidationError(name, MessageOf(duration.status()));
    variable = std::min(*duration, absl::Hours(24 * 365));
  };
  command.add_option_function<std::string>(name, read, help)
      ->type_name("DURATION")
      ->default_str(absl::FormatDuration(variable));
}

namespace {

void IgnoreLine(const std::string& /*line*/) {}

int Main(int argc, char** argv) {
  rpc::RedirectGrpcLog<IgnoreLine>();  // A call's status tells as much.
  CLI::App app("Inspects and controls kvdepotd, the KV-cache offload daemon.", "kvdepot");
  app.fallthrough();
  app.set_version_flag("--version", KVDEPOT_VERSION);
  Menu menu(app);
  for (const auto add : {AddStatus, AddTop, AddExplain, AddSizing, AddLists, AddSweeps, AddControls,
                         AddConfig, AddDoctor, AddDemo, AddDemoWorker, AddHelp}) {
    add(menu);
  }
  app.footer(
      "Examples:\n"
      "  kvdepot doctor\n"
      "  kvdepot status --json\n"
      "  kvdepot purge --tenant chat\n\n"
      "Exit codes: 0 done, 1 failed, 2 bad arguments or settings, 3 no daemon, 4 not allowed.");
  return RunCommand(app, menu.commands(), argc, argv);
}

}  // namespace
}  // namespace kvdepot::cli

int main(int argc, char** argv) { return kvdepot::RunProgram(kvdepot::cli::Main, argc, argv); }
