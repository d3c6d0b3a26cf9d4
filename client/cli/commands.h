#pragma once

#include <vector>

#include "client/cli/common_options.h"
#include "common/program.h"

namespace kvdepot::cli {

// Collects the commands, which run with the options that all of them take.
class Menu {
 public:
  using Run = std::function<absl::Status(const CommonOptions&)>;
  using RunOnDaemon = std::function<absl::Status(const client::Admin&, bool json)>;

  explicit Menu(CLI::App& app) : app_(app) { common_.AddTo(app); }

  // Each returns the command, for its own options. `examples` are lines of arguments.
  struct Entry {
    std::string name;
    std::string summary;
    std::vector<std::string> examples;
    CLI::App* parent = nullptr;  // Null for the top level.
  };
  CLI::App& Add(const Entry& entry, Run run);
  CLI::App& AddAdmin(const Entry& entry, RunOnDaemon run);

  CLI::App& app() { return app_; }
  std::span<const Command> commands() const { return commands_; }

 private:
  CLI::App& app_;
  CommonOptions common_;
  std::vector<Command> commands_;
};

// An option such as `--timeout 30s`, with the variable's value as its default.
void AddDuration(CLI::App& command, const std::string& name, absl::Duration& variable,
                 const std::string& help);

// Each of these adds the commands of one source file.
void AddStatus(Menu& menu);
void AddTop(Menu& menu);
void AddExplain(Menu& menu);
void AddSizing(Menu& menu);
void AddLists(Menu& menu);
void AddSweeps(Menu& menu);
void AddControls(Menu& menu);
void AddConfig(Menu& menu);
void AddDoctor(Menu& menu);
void AddDemo(Menu& menu);
void AddDemoWorker(Menu& menu);
void AddHelp(Menu& menu);

}  // namespace kvdepot::cli
