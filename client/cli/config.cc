// kvdepot config check, and kvdepot config show.

#include "client/cli/commands.h"
#include "client/cli/offline_report.h"
#include "client/cli/output.h"
#include "common/status.h"
#include "common/text.h"

namespace kvdepot::cli {
namespace {

absl::Status Check(const std::string& file, bool json) {
  v1::GetSettingsResponse settings;
  const absl::StatusOr<std::string> remarks =
      GetOfflineReport("settings", {"--config", file}, settings);
  if (!remarks.ok()) {
    if (json) PrintJson({{"valid", false}, {"error", MessageOf(remarks.status())}});
    return remarks.status();
  }
  // The file may be meant for a larger machine.
  if (!remarks->empty()) fmt::print(stderr, "kvdepot: warning: {}\n", *remarks);
  PrintResult(json, {{"valid", true}}, Quote(file) + " is valid.");
  return absl::OkStatus();
}

absl::Status Show(const std::optional<std::string>& file, const CommonOptions& common) {
  v1::GetSettingsResponse list;
  if (file) {
    KVD_RETURN_IF_ERROR(GetOfflineReport("settings", {"--config", *file}, list).status());
  } else {
    KVD_ASSIGN_OR_RETURN(client::AdminTarget target, common.Target());
    auto answer = client::Admin(std::move(target)).Call(&client::Admin::Stub::GetSettings);
    KVD_RETURN_IF_ERROR(common.WithOtherPlaces(answer.status()));
    list = *std::move(answer);
  }
  Table table({"KEY", "VALUE", "FROM"});
  for (const v1::GetSettingsResponse::Setting& setting : list.settings()) {
    table.Add({setting.key(), setting.value().empty() ? "-" : setting.value(),
               setting.origin().empty() ? "default" : setting.origin()});
  }
  PrintResult(common.json, ToJson(list), table.Render());
  return absl::OkStatus();
}

}  // namespace

void AddConfig(Menu& menu) {
  CLI::App* const config = menu.app().add_subcommand("config", "Check or show the settings");
  config->require_subcommand(1)->footer(
      "Examples:\n  kvdepot config check /etc/kvdepot/kvdepot.yaml\n  kvdepot config show");
  const auto file = std::make_shared<std::optional<std::string>>();
  menu.Add({"check",
            "Check a file as the daemon would at start; needs no daemon",
            {"config check /etc/kvdepot/kvdepot.yaml"},
            config},
           [file](const CommonOptions& common) { return Check(file->value_or(""), common.json); })
      .add_option("file", *file, "A YAML file of settings")
      ->required();
  menu.Add({"show",
            "Show every setting in effect, and where it comes from; secrets are hidden",
            {"config show", "config show /etc/kvdepot/kvdepot.yaml"},
            config},
           [file](const CommonOptions& common) { return Show(*file, common); })
      .add_option("file", *file, "What this file would give, not what the daemon has");
}

}  // namespace kvdepot::cli
