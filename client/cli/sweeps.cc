// kvdepot purge, pin and unpin.

#include <absl/strings/ascii.h>

#include <iostream>

#include "client/cli/commands.h"
#include "client/cli/lists.h"
#include "client/cli/names.h"
#include "client/cli/output.h"
#include "client/cli/progress.h"
#include "common/hash.h"
#include "common/status.h"
#include "common/text.h"

namespace kvdepot::cli {
namespace {

using client::Admin;

struct SweepArguments : NameArguments {
  bool all = false;
  // For a purge.
  std::optional<std::string> salt;
  bool yes = false;
  bool dry_run = false;
  bool erase = false;
  bool unlisted = false;
  // For a pin.
  std::optional<std::string> request_id;
  uint64_t tokens = 0;
};

absl::Status CheckSomethingIsNamed(const SweepArguments& arguments) {
  if (arguments.salt == "") return InvalidArgument("the salt is empty; name one");
  if (arguments.all || arguments.tenant || arguments.name_space || arguments.salt)
    return absl::OkStatus();
  return InvalidArgument("name a namespace, a --tenant, or --all");
}

v1::Selection SelectionOf(const SweepArguments& arguments,
                          const v1::ListNamespacesResponse& found) {
  v1::Selection selection;
  selection.set_all(arguments.all);
  if (!arguments.name_space) {
    selection.set_tenant(arguments.tenant.value_or(""));
    return selection;
  }
  for (const auto& status : found.namespaces()) selection.add_namespace_ids(status.id());
  if (found.namespaces().empty() && KeyFromHex(*arguments.name_space)) {
    selection.add_namespace_ids(*arguments.name_space);  // A lower tier may have it.
  }
  if (!selection.namespace_ids().empty()) selection.set_tenant(arguments.tenant.value_or(""));
  return selection;
}

std::string Amount(uint64_t objects, uint64_t bytes) {
  return fmt::format("{} ({})", Counted(objects, "object"), FormatBytes(bytes));
}

v1::PurgeRequest PurgeRequestOf(const SweepArguments& arguments, const Names& names) {
  v1::PurgeRequest request;
  request.set_erase(arguments.erase);
  // A daemon of an earlier release reads only the selection, so that must not be too wide.
  if (!arguments.salt)
    *request.mutable_selection() = SelectionOf(arguments, names.Select(arguments));
  if (!arguments.salt && (!arguments.name_space || names.MeansAnId(arguments))) return request;
  v1::PurgeRequest::Named& named =
      arguments.salt ? *request.mutable_salt() : *request.mutable_model();
  named.set_name(arguments.salt.value_or(arguments.ModelAmong(names.models())));
  named.set_tenant(arguments.tenant.value_or(""));
  return request;
}

absl::Status Confirm(const SweepArguments& arguments, const v1::ListNamespacesResponse& found) {
  std::string what = Counted(found.namespaces_size(), "namespace");
  if (!arguments.name_space) {
    what = arguments.tenant ? "all of tenant " + Quote(*arguments.tenant) : "everything";
  }
  if (arguments.salt)
    what = fmt::format("what has the salt {} in {}", Quote(*arguments.salt),
                       arguments.tenant ? "tenant " + Quote(*arguments.tenant) : "any tenant");
  if (!found.namespaces().empty()) fmt::print(stderr, "{}\n\n", TableOf(found));
  fmt::print(stderr, "Purge {}{}, in every tier? [y/N] ", arguments.erase ? "and erase " : "",
             what);
  std::string answer;
  if (!std::getline(std::cin, answer)) fmt::print(stderr, "\n");
  answer = absl::AsciiStrToLower(absl::StripAsciiWhitespace(answer));
  if (answer == "y" || answer == "yes") return absl::OkStatus();
  return absl::AbortedError("nothing was purged; answer y, or give --yes");
}

void PrintPurge(const SweepArguments& arguments, const v1::Progress& total, int namespaces,
                bool json) {
  Json result = {{"objects", total.objects()}, {"bytes", total.bytes()}, {"tiers", Json::array()}};
  const std::string amount = Amount(total.objects(), total.bytes());
  std::string text =
      arguments.dry_run
          ? fmt::format("Nothing was purged. A purge would drop {} from the host pool.", amount)
          : fmt::format("Purged {} {}, and what any lower tier had.", amount,
                        arguments.salt ? "of that salt" : "in " + Counted(namespaces, "namespace"));
  for (const v1::TierObjects& tier : total.tiers()) {
    result["tiers"].push_back(ToJson(tier));
    if (arguments.dry_run)
      text +=
          fmt::format("\nThe {} tier has {}.", tier.tier(), Amount(tier.objects(), tier.bytes()));
  }
  if (total.erased())
    text +=
        "\nThe bytes are overwritten in the host pool and on any disk, and deleted from any "
        "cluster.";
  if (!arguments.dry_run) {
    text +=
        "\nA purge does not reach an engine's own prefix cache, which may store the same prompts\n"
        "again. Before a purge, restart vLLM, or run `curl -X POST ENGINE/reset_prefix_cache` if "
        "it\n"
        "was started with VLLM_SERVER_DEV_MODE=1.";
  }
  PrintResult(json, result, text);
}

absl::Status Purge(const SweepArguments& arguments, const Admin& admin, bool json) {
  KVD_RETURN_IF_ERROR(CheckSomethingIsNamed(arguments));
  KVD_ASSIGN_OR_RETURN(const Names names, Names::Fetch(admin));
  const Names::Unknown unknown = arguments.unlisted      ? Names::Unknown::kAccept
                                 : names.may_lack_some() ? Names::Unknown::kRefuseTypos
                                                         : Names::Unknown::kRefuse;
  if (const absl::Status known = names.Check(arguments, unknown); !known.ok()) {
    const char* const hint =
        absl::IsNotFound(known) ? ", and --unlisted purges it all the same" : "";
    return {known.code(), MessageOf(known) + hint};
  }
  const v1::ListNamespacesResponse found = names.Select(arguments);
  if (!arguments.yes && !arguments.dry_run) KVD_RETURN_IF_ERROR(Confirm(arguments, found));

  KVD_ASSIGN_OR_RETURN(
      const v1::Progress total,
      CallWithProgress(admin, arguments.dry_run ? &Admin::Stub::PreviewPurge : &Admin::Stub::Purge,
                       PurgeRequestOf(arguments, names),
                       arguments.dry_run ? "counting" : "purging"));
  PrintPurge(arguments, total, found.namespaces_size(), json);
  if (arguments.dry_run || arguments.erase == total.erased()) return absl::OkStatus();
  return absl::UnimplementedError("nothing was erased, since the daemon is too old; upgrade it");
}

template <typename Request>
absl::Status ChangePins(Admin::Streaming<Request, v1::Progress> method, const char* done,
                        const SweepArguments& arguments, const Admin& admin, bool json) {
  KVD_ASSIGN_OR_RETURN(const Names names, Names::Fetch(admin));
  KVD_RETURN_IF_ERROR(names.Check(arguments, Names::Unknown::kRefuse));
  const v1::ListNamespacesResponse found = names.Select(arguments);
  Request request;
  if (arguments.request_id) {
    request.mutable_prompt()->mutable_request()->set_request_id(*arguments.request_id);
    request.mutable_prompt()->mutable_request()->set_tenant(arguments.tenant.value_or(""));
    request.mutable_prompt()->set_tokens(arguments.tokens);
  } else {
    KVD_RETURN_IF_ERROR(CheckSomethingIsNamed(arguments));
    *request.mutable_selection() = SelectionOf(arguments, found);
    if (arguments.name_space && request.selection().namespace_ids().empty()) {
      return absl::NotFoundError(Quote(*arguments.name_space) + " has nothing cached");
    }
  }
  KVD_ASSIGN_OR_RETURN(const v1::Progress total,
                       CallWithProgress(admin, method, request, "sweeping"));
  PrintResult(
      json, {{"objects", total.objects()}, {"bytes", total.bytes()}},
      fmt::format("{} {} {}.", done, Amount(total.objects(), total.bytes()),
                  arguments.request_id ? "of that prompt"
                                       : "in " + Counted(found.namespaces_size(), "namespace")));
  return absl::OkStatus();
}

struct SweepCommand {
  CLI::App& app;
  SweepArguments& arguments;
  CLI::Option* all;

  CLI::Option* AddText(const char* name, std::optional<std::string>& variable,
                       const char* help) const {
    return app
        .add_option_function<std::string>(
            name, [&variable](const std::string& text) { variable = text; }, help)
        ->excludes(all, arguments.name_space_option);
  }
};

SweepCommand AddSweep(Menu& menu, const Menu::Entry& entry,
                      std::function<absl::Status(const SweepArguments&, const Admin&, bool)> run) {
  const auto arguments = std::make_shared<SweepArguments>();
  CLI::App& app =
      menu.AddAdmin(entry, [arguments, run = std::move(run)](const Admin& admin, bool json) {
        return run(*arguments, admin, json);
      });
  arguments->AddTo(app);
  return {app, *arguments,
          app.add_flag("--all", arguments->all, "Every namespace")
              ->excludes(arguments->name_space_option, arguments->tenant_option)};
}

}  // namespace

void AddSweeps(Menu& menu) {
  const SweepCommand purge =
      AddSweep(menu,
               {"purge",
                "Drop a model, a tenant, one user's salt or everything, in every tier",
                {"purge meta-llama/Llama-3.1-8B", "purge --tenant chat --dry-run",
                 "purge --salt user-42 --erase", "purge --all --yes"}},
               Purge);
  purge.AddText("--salt", purge.arguments.salt,
                "Only what requests with this cache_salt have stored");
  purge.app.add_flag("-y,--yes", purge.arguments.yes, "Do not ask first");
  purge.app.add_flag("--dry-run", purge.arguments.dry_run, "Only count what would be dropped");
  purge.app.add_flag("--erase", purge.arguments.erase, "Also overwrite or delete the bytes");
  purge.app.add_flag("--unlisted", purge.arguments.unlisted,
                     "Accept a name that the daemon does not know");

  for (const SweepCommand& command :
       {AddSweep(menu,
                 {"pin",
                  "Keep one prompt, or what a namespace holds now, from eviction",
                  {"pin --request warm-up --tokens 2000", "pin 5f3a09c2", "pin --tenant chat"}},
                 std::bind_front(ChangePins<v1::PinRequest>, &Admin::Stub::Pin, "Pinned")),
        AddSweep(menu,
                 {"unpin",
                  "Let a pinned prompt or namespace be evicted again",
                  {"unpin 5f3a09c2", "unpin --all"}},
                 std::bind_front(ChangePins<v1::UnpinRequest>, &Admin::Stub::Unpin, "Unpinned"))}) {
    CLI::Option* const request = command.AddText("--request", command.arguments.request_id,
                                                 "Only the prompt of this recent request");
    command.app
        .add_option("--tokens", command.arguments.tokens, "Only so many of its first tokens")
        ->needs(request)
        ->check(CLI::PositiveNumber);
  }
}

}  // namespace kvdepot::cli
