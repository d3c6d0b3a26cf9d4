// kvdepot purge, pin and unpin.

#include <absl/strings/ascii.h>

#include <filesystem>

#include "client/cli/commands.h"
#include "client/cli/lists.h"
#include "client/cli/output.h"
#include "client/cli/progress.h"
#include "common/hash.h"
#include "common/status.h"
#include "common/text.h"

namespace kvdepot::cli {
namespace {

using client::Admin;

template <typename Request, Admin::Streaming<Request, v1::Progress> kMethod>
absl::StatusOr<v1::Progress> Sweep(const Admin& admin, const v1::Selection& selection,
                                   const char* doing) {
  Request request;
  *request.mutable_selection() = selection;
  return CallWithProgress(admin, kMethod, request, doing);
}

struct Verb {
  Menu::Entry entry;
  absl::StatusOr<v1::Progress> (*call)(const Admin&, const v1::Selection&, const char* doing);
  const char* doing;
  const char* done;
  bool asks = false;
};

struct SweepArguments {
  std::optional<std::string> name_space;
  std::optional<std::string> tenant;
  bool all = false;
  bool yes = false;
};

// The namespaces that the arguments mean. A model may have several; an id must name one.
absl::StatusOr<v1::ListNamespacesResponse> Find(const SweepArguments& arguments,
                                                const Admin& admin) {
  constexpr size_t kShortestId = 4;
  KVD_ASSIGN_OR_RETURN(const auto list, admin.Call(&Admin::Stub::ListNamespaces));
  const std::string name = arguments.name_space.value_or("");
  // The vLLM connector names a folder of weights by its resolved path.
  std::error_code not_a_folder;
  const std::string folder = std::filesystem::canonical(name, not_a_folder).string();
  v1::ListNamespacesResponse by_model;
  v1::ListNamespacesResponse by_id;
  for (const v1::NamespaceStatus& status : list.namespaces()) {
    if (arguments.tenant && status.tenant() != arguments.tenant) continue;
    const std::string& model = status.namespace_().model();
    if (!arguments.name_space || model == name || (!not_a_folder && model == folder)) {
      *by_model.add_namespaces() = status;
    } else if (name.size() >= kShortestId && status.id().starts_with(name)) {
      *by_id.add_namespaces() = status;
    }
  }
  if (!arguments.name_space || !by_model.namespaces().empty()) return by_model;
  if (by_id.namespaces().empty() && arguments.tenant &&
      KeyFromHex(name)) {  // A lower tier may have it.
    v1::NamespaceStatus& unlisted = *by_id.add_namespaces();
    unlisted.set_id(name);
    unlisted.set_tenant(*arguments.tenant);
  }
  if (by_id.namespaces_size() == 1) return by_id;
  return absl::NotFoundError(
      by_id.namespaces().empty()
          ? fmt::format("no namespace has the id or model {}; `kvdepot namespaces` lists them. For "
                        "one that only a lower tier holds, give its whole id and --tenant",
                        Quote(name))
          : fmt::format("several ids start with {}; give more digits", Quote(name)));
}

absl::Status Confirm(const SweepArguments& arguments, const v1::ListNamespacesResponse& found) {
  std::string what = Counted(found.namespaces_size(), "namespace");
  if (!arguments.name_space) {
    what = arguments.tenant ? "all of tenant " + Quote(*arguments.tenant) : "everything";
  }
  if (!found.namespaces().empty()) fmt::print(stderr, "{}\n\n", TableOf(found));
  fmt::print(stderr, "Purge {}, in every tier? [y/N] ", what);
  std::string answer;
  if (!std::getline(std::cin, answer)) fmt::print(stderr, "\n");
  answer = absl::AsciiStrToLower(absl::StripAsciiWhitespace(answer));
  if (answer == "y" || answer == "yes") return absl::OkStatus();
  return absl::AbortedError("nothing was purged; answer y, or give --yes");
}

absl::Status Run(const Verb& verb, const SweepArguments& arguments, const Admin& admin, bool json) {
  // An empty name is most likely a shell's unset variable.
  if ((!arguments.all && !arguments.tenant && !arguments.name_space) || arguments.tenant == "" ||
      arguments.name_space == "") {
    return InvalidArgument("name a namespace, a --tenant, or --all");
  }
  KVD_ASSIGN_OR_RETURN(const v1::ListNamespacesResponse found, Find(arguments, admin));
  v1::Selection selection;
  selection.set_all(arguments.all);
  selection.set_tenant(arguments.tenant.value_or(""));
  if (arguments.name_space) {
    for (const auto& status : found.namespaces()) selection.add_namespace_ids(status.id());
  }
  if (verb.asks && !arguments.yes) KVD_RETURN_IF_ERROR(Confirm(arguments, found));

  KVD_ASSIGN_OR_RETURN(const v1::Progress total, verb.call(admin, selection, verb.doing));
  PrintResult(json, {{"objects", total.objects()}, {"bytes", total.bytes()}},
              fmt::format("{} {} ({}) in {}{}.", verb.done, Counted(total.objects(), "object"),
                          FormatBytes(total.bytes()), Counted(found.namespaces_size(), "namespace"),
                          verb.asks ? ", and what any lower tier had" : ""));
  return absl::OkStatus();
}

void Add(Menu& menu, const Verb& verb) {
  const auto arguments = std::make_shared<SweepArguments>();
  CLI::App& app = menu.AddAdmin(verb.entry, [verb, arguments](const Admin& admin, bool json) {
    return Run(verb, *arguments, admin, json);
  });
  // Bound to an optional, an empty argument would count as none, and so widen the selection.
  const auto add = [&](const char* name, std::optional<std::string>& variable, const char* help) {
    return app.add_option_function<std::string>(
        name, [&variable](const std::string& text) { variable = text; }, help);
  };
  CLI::Option* const name_space =
      add("namespace", arguments->name_space, "Its id, or a model for all of that model's");
  CLI::Option* const tenant = add("--tenant", arguments->tenant, "Only this tenant's");
  app.add_flag("--all", arguments->all, "Every namespace")->excludes(name_space, tenant);
  if (verb.asks) app.add_flag("-y,--yes", arguments->yes, "Do not ask first");
}

}  // namespace

void AddSweeps(Menu& menu) {
  Add(menu, {{"purge",
              "Drop a namespace, a tenant or everything, in every tier",
              {"purge meta-llama/Llama-3.1-8B", "purge --tenant chat", "purge --all --yes"}},
             Sweep<v1::PurgeRequest, &Admin::Stub::Purge>,
             "purging",
             "Purged",
             /*asks=*/true});
  Add(menu, {{"pin",
              "Keep what a namespace holds now from eviction",
              {"pin 5f3a09c2", "pin --tenant chat"}},
             Sweep<v1::PinRequest, &Admin::Stub::Pin>,
             "pinning",
             "Pinned"});
  Add(menu, {{"unpin", "Let it be evicted again", {"unpin 5f3a09c2", "unpin --all"}},
             Sweep<v1::UnpinRequest, &Admin::Stub::Unpin>,
             "unpinning",
             "Unpinned"});
}

}  // namespace kvdepot::cli
