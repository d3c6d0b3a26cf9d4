#pragma once

#include <CLI/CLI.hpp>
#include <map>
#include <optional>
#include <span>
#include <string>

#include "client/cpp/admin.h"

namespace kvdepot::cli {

// The arguments by which a command is told which namespaces it is for.
struct NameArguments {
  void AddTo(CLI::App& command);

  bool Covers(const v1::NamespaceStatus& status) const;
  // The model's name as the daemon may know it: the vLLM connector resolves a folder's path.
  std::string ModelAmong(std::span<const std::string> models) const;

  std::optional<std::string> name_space;  // A model, or the start of an id.
  std::optional<std::string> tenant;
  CLI::Option* name_space_option = nullptr;
  CLI::Option* tenant_option = nullptr;
};

// The tenants, models and namespaces that a daemon knows of.
class Names {
 public:
  // What to do with a name that is not among them.
  enum class Unknown {
    kRefuse,
    kRefuseTypos,  // It may come later, or only a lower tier may have it.
    kAccept,
  };

  static absl::StatusOr<Names> Fetch(const client::Admin& admin);

  // Both fail with the nearest known name, and warn of an unknown one that they let pass.
  absl::Status CheckTenant(const std::string& tenant, Unknown unknown) const;
  absl::Status Check(const NameArguments& arguments, Unknown unknown) const;

  v1::ListNamespacesResponse Select(const NameArguments& arguments) const;
  // Whether the namespace argument is the start of an id, and no model.
  bool MeansAnId(const NameArguments& arguments) const;
  // Whether a lower tier may hold what the daemon has no name for.
  bool may_lack_some() const { return may_lack_some_; }
  std::span<const std::string> models() const { return models_; }
  const v1::ListNamespacesResponse& list() const { return list_; }

 private:
  v1::ListNamespacesResponse list_;
  std::vector<std::string> tenants_;
  std::vector<std::string> models_;
  bool may_lack_some_ = false;
};

// Says of a stream's items whether the arguments cover them. Their namespaces may be new.
class NamespaceFilter {
 public:
  // Both must outlive it.
  static absl::StatusOr<NamespaceFilter> Create(const client::Admin& admin,
                                                const NameArguments& arguments);

  bool Passes(const std::string& namespace_id);

 private:
  NamespaceFilter(const client::Admin& admin, const NameArguments& arguments)
      : admin_(&admin), arguments_(&arguments) {}

  void Learn(const Names& names);

  const client::Admin* admin_;
  const NameArguments* arguments_;
  std::map<std::string, bool> passes_;  // By id.
};

// Its display name, or else its model.
inline const std::string& NameOf(const v1::NamespaceStatus& status) {
  return status.name().empty() ? status.namespace_().model() : status.name();
}

}  // namespace kvdepot::cli
