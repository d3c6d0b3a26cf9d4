#include "server/config/tcp_checks.h"

#include <openssl/pem.h>

#include <memory>

#include "common/status.h"
#include "common/text.h"

namespace kvdepot::config {
namespace {

template <typename T>
using Owned = std::unique_ptr<T, void (*)(T*)>;

Owned<BIO> StreamOf(const File& file) {
  return {BIO_new_mem_buf(file.text.data(), static_cast<int>(file.text.size())), BIO_free_all};
}

Owned<X509> CertificateOf(const File& file) {
  return {PEM_read_bio_X509(StreamOf(file).get(), nullptr, nullptr, nullptr), X509_free};
}

Owned<EVP_PKEY> PrivateKeyOf(const File& file) {
  // Or OpenSSL would ask at the terminal.
  const auto no_password = [](char* /*out*/, int /*size*/, int /*flag*/, void* /*data*/) {
    return -1;
  };
  return {PEM_read_bio_PrivateKey(StreamOf(file).get(), nullptr, no_password, nullptr),
          EVP_PKEY_free};
}

absl::Status CheckTls(const Settings& settings) {
  const Tcp& tcp = settings.tcp;
  if (!tcp.certificate) {
    if (!tcp.key && !tcp.client_ca) return absl::OkStatus();
    return settings.Refuse(tcp.key ? "tcp.key" : "tcp.client_ca", "set tcp.certificate too");
  }
  if (!tcp.key) return settings.Refuse("tcp.certificate", "set tcp.key too");

  constexpr const char* kNoCertificate = "the file has no certificate; give one in PEM";
  const Owned<X509> certificate = CertificateOf(*tcp.certificate);
  if (!certificate) return settings.Refuse("tcp.certificate", kNoCertificate);
  if (tcp.client_ca && !CertificateOf(*tcp.client_ca)) {
    return settings.Refuse("tcp.client_ca", kNoCertificate);
  }
  const Owned<EVP_PKEY> key = PrivateKeyOf(*tcp.key);
  if (!key || X509_check_private_key(certificate.get(), key.get()) != 1) {
    return settings.Refuse(
        "tcp.key", "give the private key of tcp.certificate, in PEM and without a password");
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status CheckTcp(const Settings& settings) {
  KVD_RETURN_IF_ERROR(CheckTls(settings));
  const Tcp& tcp = settings.tcp;
  if (tcp.certificate && (!tcp.token.empty() || tcp.client_ca)) return absl::OkStatus();
  for (const auto& [key, address] :
       {std::pair("tcp.admin", tcp.admin), {"tcp.metrics", tcp.metrics}}) {
    if (!address || address->loopback) continue;
    return settings.Refuse(
        key, fmt::format("{} is beyond loopback, which needs TLS (tcp.certificate and tcp.key) "
                         "and either tcp.token_file or tcp.client_ca; or listen on 127.0.0.1",
                         address->text()));
  }
  return absl::OkStatus();
}

}  // namespace kvdepot::config
