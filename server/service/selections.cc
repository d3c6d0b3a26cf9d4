#include "server/service/selections.h"

#include <absl/strings/str_join.h>

#include "common/status.h"
#include "common/text.h"

namespace kvdepot::service {

absl::StatusOr<depot::Selection> SelectionOf(const v1::Selection& message, depot::Depot& depot) {
  if (message.all() != (message.tenant().empty() && message.namespace_ids().empty())) {
    return InvalidArgument("set all, or else namespace_ids or tenant");
  }
  if (message.all()) return depot::Selection();
  if (message.namespace_ids().empty()) return depot::Selection{.tenant = message.tenant()};

  std::map<Key, Key> known;
  for (const auto& [id, names] : depot.directory().entries()) known[id] = names.tenant_id;
  for (const auto& [id, held] : depot.ledger().ListTiers()) known[id] = held.names.tenant_id;
  for (const auto& [account, usage] : depot.ledger().List())
    known[account->id] = account->tenant_id;
  const bool has_tenant = !message.tenant().empty();
  const Key tenant = depot::TenantId(message.tenant());
  std::map<Key, Key> named;
  for (const std::string& hex : message.namespace_ids()) {
    const std::optional<Key> id = KeyFromHex(hex);
    if (!id) return InvalidArgument("{} is no namespace id; give all 32 digits", Quote(hex));
    const auto found = known.find(*id);
    if (found == known.end() ? !has_tenant : has_tenant && found->second != tenant) {
      return absl::NotFoundError(
          fmt::format("namespace {} is unknown, or another tenant's; name its tenant", hex));
    }
    named[*id] = has_tenant ? tenant : found->second;
  }
  return depot::Selection{.namespaces = std::move(named)};
}

absl::StatusOr<depot::PurgeRequest> PurgeOf(const v1::PurgeRequest& message, depot::Depot& depot) {
  depot::PurgeRequest purge{
      .model = message.model().name(), .salt = message.salt().name(), .erase = message.erase()};
  if (message.named_case() == v1::PurgeRequest::NAMED_NOT_SET) {
    KVD_ASSIGN_OR_RETURN(purge.selection, SelectionOf(message.selection(), depot));
    return purge;
  }
  const v1::PurgeRequest::Named& named = message.has_model() ? message.model() : message.salt();
  if (named.name().empty()) return InvalidArgument("the model or the salt is empty; name one");
  if (!named.tenant().empty()) purge.selection.tenant = named.tenant();
  return purge;
}

std::string Describe(const v1::Selection& selection) {
  if (selection.all()) return "everything";
  if (selection.namespace_ids().empty()) return "tenant " + Quote(selection.tenant());
  return "namespaces " + Quote(absl::StrJoin(selection.namespace_ids(), " "));
}

std::string Describe(const v1::PurgeRequest& request) {
  if (request.named_case() == v1::PurgeRequest::NAMED_NOT_SET) return Describe(request.selection());
  const std::string& tenant = (request.has_model() ? request.model() : request.salt()).tenant();
  return fmt::format("{} of {}",
                     request.has_model() ? "model " + Quote(request.model().name()) : "one salt",
                     tenant.empty() ? "every tenant" : "tenant " + Quote(tenant));
}

}  // namespace kvdepot::service
