#include "client/cli/names.h"

#include <algorithm>
#include <filesystem>

#include "common/hash.h"
#include "common/status.h"
#include "common/text.h"

namespace kvdepot::cli {
namespace {

constexpr size_t kShortestId = 4;

absl::Status CheckName(const char* kind, const std::string& name,
                       std::span<const std::string> known, Names::Unknown unknown) {
  if (std::ranges::count(known, name) > 0 || unknown == Names::Unknown::kAccept)
    return absl::OkStatus();
  const std::optional<Nearest> nearest = FindNearest(name, known);
  const std::string text = fmt::format("no {} {} is known", kind, Quote(name));
  if (unknown == Names::Unknown::kRefuseTypos && !(nearest && nearest->is_close)) {
    fmt::print(stderr, "kvdepot: warning: {} so far\n", text);
    return absl::OkStatus();
  }
  return absl::NotFoundError(
      fmt::format("{}; {}`kvdepot namespaces` lists them", text,
                  nearest ? fmt::format("did you mean {}? ", Quote(nearest->name)) : ""));
}

}  // namespace

void NameArguments::AddTo(CLI::App& command) {
  // Bound to an optional, an empty argument would count as none, and so widen the selection.
  const auto add = [&](const char* name, std::optional<std::string>& variable, const char* help) {
    return command.add_option_function<std::string>(
        name, [&variable](const std::string& text) { variable = text; }, help);
  };
  name_space_option =
      add("namespace", name_space, "A namespace's id, or a model to mean all its namespaces");
  tenant_option = add("--tenant", tenant, "Only this tenant's namespaces");
}

bool NameArguments::Covers(const v1::NamespaceStatus& status) const {
  if (tenant && status.tenant() != tenant) return false;
  if (!name_space) return true;
  const std::array names = {status.namespace_().model(), NameOf(status)};
  return std::ranges::count(names, ModelAmong(names)) > 0 ||
         (name_space->size() >= kShortestId && status.id().starts_with(*name_space));
}

std::string NameArguments::ModelAmong(std::span<const std::string> models) const {
  const std::string name = name_space.value_or("");
  std::error_code not_a_folder;
  const std::string folder = std::filesystem::canonical(name, not_a_folder).string();
  return not_a_folder || std::ranges::count(models, name) > 0 ? name : folder;
}

absl::StatusOr<Names> Names::Fetch(const client::Admin& admin) {
  Names names;
  KVD_ASSIGN_OR_RETURN(names.list_, admin.Call(&client::Admin::Stub::ListNamespaces));
  KVD_ASSIGN_OR_RETURN(const auto status, admin.Call(&client::Admin::Stub::GetStatus));
  names.tenants_.assign(names.list_.known_tenants().begin(), names.list_.known_tenants().end());
  names.models_.assign(names.list_.known_models().begin(), names.list_.known_models().end());
  names.may_lack_some_ = std::ranges::count(status.tiers(), "cluster", &v1::TierStatus::name) > 0;
  for (const v1::NamespaceStatus& listed : names.list_.namespaces()) {
    names.may_lack_some_ |= NameOf(listed).empty();
    if (!listed.tenant().empty()) names.tenants_.push_back(listed.tenant());
    if (!NameOf(listed).empty()) names.models_.push_back(NameOf(listed));
  }
  return names;
}

absl::Status Names::CheckTenant(const std::string& tenant, Unknown unknown) const {
  return CheckName("tenant", tenant, tenants_, unknown);
}

absl::Status Names::Check(const NameArguments& arguments, Unknown unknown) const {
  // An empty name is most likely a shell's unset variable.
  if (arguments.tenant == "" || arguments.name_space == "") {
    return InvalidArgument("a name is empty; name a namespace, a --tenant, or --all");
  }
  const bool is_whole_id = arguments.name_space && KeyFromHex(*arguments.name_space);
  if (arguments.tenant) {
    KVD_RETURN_IF_ERROR(CheckTenant(*arguments.tenant, is_whole_id ? Unknown::kAccept : unknown));
  }
  if (!arguments.name_space || is_whole_id) return absl::OkStatus();
  if (!MeansAnId(arguments)) {
    return CheckName("model or namespace", arguments.ModelAmong(models_), models_, unknown);
  }
  if (Select(arguments).namespaces_size() == 1) return absl::OkStatus();
  return absl::NotFoundError(
      fmt::format("several ids start with {}; give more digits", Quote(*arguments.name_space)));
}

v1::ListNamespacesResponse Names::Select(const NameArguments& arguments) const {
  v1::ListNamespacesResponse selected;
  for (const v1::NamespaceStatus& status : list_.namespaces()) {
    if (arguments.Covers(status)) *selected.add_namespaces() = status;
  }
  return selected;
}

bool Names::MeansAnId(const NameArguments& arguments) const {
  if (!arguments.name_space || std::ranges::count(models_, arguments.ModelAmong(models_)) > 0)
    return false;
  return KeyFromHex(*arguments.name_space) || !Select(arguments).namespaces().empty();
}

absl::StatusOr<NamespaceFilter> NamespaceFilter::Create(const client::Admin& admin,
                                                        const NameArguments& arguments) {
  KVD_ASSIGN_OR_RETURN(const Names names, Names::Fetch(admin));
  KVD_RETURN_IF_ERROR(names.Check(arguments, Names::Unknown::kRefuseTypos));
  NamespaceFilter filter(admin, arguments);
  filter.Learn(names);
  return filter;
}

bool NamespaceFilter::Passes(const std::string& namespace_id) {
  if (!arguments_->name_space && !arguments_->tenant) return true;
  if (!passes_.contains(namespace_id)) {
    if (const absl::StatusOr<Names> names = Names::Fetch(*admin_); names.ok()) Learn(*names);
  }
  const auto [known, is_new] = passes_.try_emplace(namespace_id, false);
  if (is_new)
    fmt::print(
        stderr,
        "kvdepot: warning: namespace {:.8} has gone before its names were read, and is left out\n",
        namespace_id);
  return known->second;
}

void NamespaceFilter::Learn(const Names& names) {
  for (const v1::NamespaceStatus& status : names.list().namespaces())
    passes_[status.id()] = arguments_->Covers(status);
}

}  // namespace kvdepot::cli
