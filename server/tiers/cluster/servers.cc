#include "server/tiers/cluster/servers.h"

#include "common/status.h"
#include "common/text.h"

namespace kvdepot::tiers::cluster {

absl::StatusOr<std::unique_ptr<Servers>> Servers::Create(const ClusterOptions& options) {
  if (options.addresses.empty()) {
    return InvalidArgument("the cluster tier has no address; give one like cache.example:6379");
  }
  std::vector<Address> seeds;
  for (const std::string& text : options.addresses) {
    KVD_ASSIGN_OR_RETURN(Address address, Address::Parse(text));
    seeds.push_back(std::move(address));
  }
  if (options.key_prefix.find_first_of("{}") != std::string::npos) {
    return InvalidArgument("the key prefix {} would put all keys on one node; drop its braces",
                           Quote(options.key_prefix));
  }
  if (options.expiry.count() <= 0 || options.timeout.count() <= 0) {
    return InvalidArgument("the cluster tier's expiry and timeout must be 1ms or more");
  }
  KVD_ASSIGN_OR_RETURN(const TlsContext tls, MakeTlsContext(options.tls));
  return std::unique_ptr<Servers>(new Servers{options, tls, Router(seeds)});
}

}  // namespace kvdepot::tiers::cluster
