#include "server/tiers/cluster/tls.h"

#include <openssl/err.h>
#include <openssl/ssl.h>
#include <openssl/x509v3.h>

#include <array>

#include "common/status.h"
#include "common/text.h"

namespace kvdepot::tiers::cluster {
namespace {

std::string TakeOpenSslError() {
  const unsigned long error = ERR_get_error();
  ERR_clear_error();
  if (ERR_SYSTEM_ERROR(error)) return std::generic_category().message(ERR_GET_REASON(error));
  const char* const reason = ERR_reason_error_string(error);
  return reason != nullptr ? reason : "the connection was closed";
}

absl::Status Unreadable(const char* setting, const std::string& path, const char* content) {
  return InvalidArgument("cannot use {} as {}: {}; give {} in PEM, saved as ASCII", Quote(path),
                         setting, TakeOpenSslError(), content);
}

}  // namespace

absl::StatusOr<TlsContext> MakeTlsContext(const TlsOptions& options) {
  if (options.mode == TlsOptions::Mode::kOff) return TlsContext();
  TlsContext context(SSL_CTX_new(TLS_client_method()), SSL_CTX_free);
  SSL_CTX* const raw = context.get();
  if (raw == nullptr) throw std::bad_alloc();
  SSL_CTX_set_min_proto_version(raw, TLS1_2_VERSION);
  SSL_CTX_set_verify(raw, SSL_VERIFY_PEER, nullptr);
  // OpenSSL would ask for a key's passphrase on the terminal.
  SSL_CTX_set_default_passwd_cb(raw, [](char*, int, int, void*) { return -1; });

  if (options.ca_path.empty()) {
    SSL_CTX_set_default_verify_paths(raw);
  } else if (SSL_CTX_load_verify_file(raw, options.ca_path.c_str()) != 1) {
    return Unreadable("cluster.ca", options.ca_path, "the authority's certificate");
  }
  if (options.certificate_path.empty()) return context;
  if (SSL_CTX_use_certificate_chain_file(raw, options.certificate_path.c_str()) != 1) {
    return Unreadable("cluster.certificate", options.certificate_path, "a certificate chain");
  }
  if (SSL_CTX_use_PrivateKey_file(raw, options.key_path.c_str(), SSL_FILETYPE_PEM) != 1 ||
      SSL_CTX_check_private_key(raw) != 1) {
    return Unreadable("cluster.key", options.key_path,
                      "that certificate's private key, without a passphrase,");
  }
  return context;
}

TlsStream::TlsStream(const TlsContext& context, const std::string& host)
    : host_(host), ssl_(SSL_new(context.get()), SSL_free) {
  if (!ssl_) throw std::bad_alloc();
  SSL_set_bio(ssl_.get(), BIO_new(BIO_s_mem()), BIO_new(BIO_s_mem()));
  SSL_set_connect_state(ssl_.get());
  X509_VERIFY_PARAM* const checks = SSL_get0_param(ssl_.get());
  if (X509_VERIFY_PARAM_set1_ip_asc(checks, host_.c_str()) == 1) return;
  if (X509_VERIFY_PARAM_set1_host(checks, host_.data(), host_.size()) != 1) throw std::bad_alloc();
  SSL_set_tlsext_host_name(ssl_.get(), host_.c_str());
}

absl::StatusOr<size_t> TlsStream::Encrypt(std::string_view text, std::string& wire) {
  ERR_clear_error();
  size_t taken = 0;
  int result = SSL_do_handshake(ssl_.get());
  if (result == 1 && !text.empty()) {
    result = SSL_write_ex(ssl_.get(), text.data(), text.size(), &taken);
  }
  if (result != 1) KVD_RETURN_IF_ERROR(ErrorOf(result));

  BIO* const output = SSL_get_wbio(ssl_.get());
  char* start = nullptr;
  const size_t bytes = BIO_get_mem_data(output, &start);
  wire.append(std::string_view(start, bytes));
  (void)BIO_reset(output);
  return taken;
}

absl::Status TlsStream::Decrypt(std::string_view wire,
                                absl::FunctionRef<void(std::string_view)> on_text) {
  ERR_clear_error();
  BIO_write(SSL_get_rbio(ssl_.get()), wire.data(), static_cast<int>(wire.size()));
  thread_local std::array<char, SSL3_RT_MAX_PLAIN_LENGTH> text;
  for (size_t bytes = 0;;) {
    const int result = SSL_read_ex(ssl_.get(), text.data(), text.size(), &bytes);
    if (result != 1) return ErrorOf(result);
    on_text({text.data(), bytes});
  }
}

bool TlsStream::is_established() const { return SSL_is_init_finished(ssl_.get()) == 1; }

absl::Status TlsStream::ErrorOf(int result) const {
  if (SSL_get_error(ssl_.get(), result) == SSL_ERROR_WANT_READ) return absl::OkStatus();
  const std::string cause = TakeOpenSslError();
  const long verdict = SSL_get_verify_result(ssl_.get());
  if (verdict == X509_V_ERR_HOSTNAME_MISMATCH || verdict == X509_V_ERR_IP_ADDRESS_MISMATCH) {
    return absl::UnauthenticatedError(fmt::format(
        "its certificate is not for {}; give the name in it as cluster.server_name", Quote(host_)));
  }
  if (verdict != X509_V_OK) {
    return absl::UnauthenticatedError(
        fmt::format("its certificate is not trusted: {}; check it, and cluster.ca",
                    X509_verify_cert_error_string(verdict)));
  }
  return absl::UnavailableError(fmt::format(
      "TLS failed: {}; check that the port has TLS, and whether it wants cluster.certificate",
      cause));
}

}  // namespace kvdepot::tiers::cluster
