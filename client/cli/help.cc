// kvdepot help and completion, and what is said of a mistyped command.

#include <absl/strings/str_replace.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include "client/cli/commands.h"
#include "common/status.h"
#include "common/text.h"

namespace kvdepot::cli {
namespace {

std::vector<const CLI::App*> CommandsOf(const CLI::App& app) {
  return app.get_subcommands([](const CLI::App* command) { return !command->get_group().empty(); });
}

std::vector<std::string> CommandNamesOf(const CLI::App& app) {
  std::vector<std::string> names;
  for (const CLI::App* const command : CommandsOf(app)) names.push_back(command->get_name());
  return names;
}

// Its own, and those that all commands take.
std::vector<std::string> FlagsOf(const CLI::App& app) {
  std::vector<std::string> flags;
  for (const CLI::App* level = &app; level != nullptr; level = level->get_parent()) {
    for (const CLI::Option* const option : level->get_options()) {
      for (const std::string& name : option->get_lnames()) {
        if (std::ranges::count(flags, "--" + name) == 0) flags.push_back("--" + name);
      }
    }
  }
  return flags;
}

std::string NotAmong(const char* kind, const std::string& word,
                     std::span<const std::string> names) {
  return fmt::format("{} is not {}; did you mean {}?", Quote(word), kind,
                     FindNearest(word, names).value_or(Nearest{"--help"}).name);
}

// CLI11 checks what is required before it looks at what is left over.
std::string ExplainFailure(const CLI::App* root, const CLI::Error& error) {
  const CLI::App* app = root;
  while (!app->get_subcommands().empty()) app = app->get_subcommands().front();
  for (const std::string& word : root->remaining(/*recurse=*/true)) {
    if (word.starts_with("--") && word.size() > 2) {
      return "kvdepot: " + NotAmong("an option", word.substr(0, word.find('=')), FlagsOf(*app)) +
             "\n";
    }
    if (!word.starts_with('-') && !CommandsOf(*app).empty()) {
      return "kvdepot: " + NotAmong("a command", word, CommandNamesOf(*app)) + "\n";
    }
  }
  if (!CommandsOf(*app).empty() && error.get_name() == "RequiredError") return root->help();
  return CLI::FailureMessage::simple(root, error);
}

absl::Status ShowHelp(const CLI::App& root, std::span<const std::string> words) {
  const CLI::App* app = &root;
  std::string path;
  for (const std::string& word : words) {
    const std::vector<const CLI::App*> commands = CommandsOf(*app);
    const auto found = std::ranges::find(commands, word, &CLI::App::get_name);
    if (found == commands.end())
      return absl::InvalidArgumentError(NotAmong("a command", word, CommandNamesOf(*app)));
    path += (path.empty() ? "" : " ") + app->get_name();
    app = *found;
  }
  fmt::print("{}", app->get_formatter()->make_help(
                       app, app == &root ? root.get_name() : path + " " + app->get_name(),
                       CLI::AppFormatMode::Normal));
  return absl::OkStatus();
}

std::string WordsAfter(const CLI::App& command, const CLI::App& root) {
  const std::vector<std::string> commands =
      CommandNamesOf(command.get_name() == "help" ? root : command);
  return fmt::format("{} {}", fmt::join(commands, " "), fmt::join(FlagsOf(command), " "));
}

std::string BashCompletion(const CLI::App& root) {
  std::string cases;
  for (const CLI::App* const command : CommandsOf(root)) {
    cases += fmt::format("      {}) words='{}'; break ;;\n", command->get_name(),
                         WordsAfter(*command, root));
  }
  return fmt::format(R"sh(_kvdepot() {{
  local word words='{}'
  for word in "${{COMP_WORDS[@]:1:COMP_CWORD-1}}"; do
    case $word in
{}    esac
  done
  COMPREPLY=($(compgen -W "$words" -- "${{COMP_WORDS[COMP_CWORD]}}"))
}}
complete -o default -F _kvdepot kvdepot
)sh",
                     WordsAfter(root, root), cases);
}

std::string FishCompletion(const CLI::App& root) {
  std::string text;
  for (const CLI::App* const command : CommandsOf(root)) {
    text += fmt::format("complete -c kvdepot -n __fish_use_subcommand -f -a {} -d '{}'\n",
                        command->get_name(),
                        absl::StrReplaceAll(command->get_description(), {{"'", "\\'"}}));
    text += fmt::format("complete -c kvdepot -n '__fish_seen_subcommand_from {}' -a '{}'\n",
                        command->get_name(), WordsAfter(*command, root));
  }
  return text;
}

}  // namespace

void AddHelp(Menu& menu) {
  menu.app().failure_message(ExplainFailure);
  const CLI::App& root = menu.app();

  const auto shell = std::make_shared<std::string>();
  menu.Add({"completion",
            "Print the script with which a shell completes these commands",
            {"completion bash > ~/.local/share/bash-completion/completions/kvdepot"}},
           [&root, shell](const CommonOptions& /*common*/) {
             if (*shell == "zsh") fmt::print("autoload -U +X bashcompinit && bashcompinit\n");
             fmt::print("{}", *shell == "fish" ? FishCompletion(root) : BashCompletion(root));
             return absl::OkStatus();
           })
      .add_option("shell", *shell, "Which shell")
      ->required()
      ->check(CLI::IsMember({"bash", "zsh", "fish"}));

  const auto words = std::make_shared<std::vector<std::string>>();
  menu.Add({"help", "Show this help, or a command's", {"help purge"}},
           [&root, words](const CommonOptions& /*common*/) { return ShowHelp(root, *words); })
      .add_option("command", *words, "The command");
}

}  // namespace kvdepot::cli
