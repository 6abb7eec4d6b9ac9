#include "transport/tls.h"

#include <openssl/core_names.h>
#include <openssl/err.h>
#include <openssl/kdf.h>
#include <openssl/ssl.h>

#include <stdexcept>
#include <utility>

#include "os/fork_delay.h"
#include "protocol/handshake.h"
#include "transport/byte_stream.h"

namespace oxcart::rpc {
namespace {

// These three are part of the wire format.
constexpr std::string_view kIdentity = "oxcart";
constexpr std::string_view kKeyInfo = "oxcart token v1";
constexpr std::array<unsigned char, 2> kAes128GcmSha256{0x13, 0x01};

constexpr std::size_t kReadAheadBytes = 256 << 10;

// Also leaves the thread's queue of errors empty, for the host program's own use of OpenSSL.
std::string take_reason() {
  const char* reason = ERR_reason_error_string(ERR_peek_error());
  ERR_clear_error();
  return reason != nullptr ? reason : "the other end closed it";
}

void require(bool succeeded) {
  if (!succeeded) throw std::runtime_error("OpenSSL cannot set up TLS 1.3: " + take_reason());
}

// Any call may take one of OpenSSL's global locks, so each is made under a `ForkDelay`.
template <auto release>
constexpr auto kDeleter = [](auto* object) {
  const ForkDelay delay;
  release(object);
};

OSSL_PARAM octets(const char* name, std::string_view bytes) {
  // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): the size goes with it.
  return OSSL_PARAM_construct_octet_string(name, const_cast<char*>(bytes.data()), bytes.size());
}

void derive_key(std::string_view token, std::span<unsigned char> key) {
  const std::shared_ptr<EVP_KDF> hkdf(EVP_KDF_fetch(nullptr, "HKDF", nullptr), EVP_KDF_free);
  const std::shared_ptr<EVP_KDF_CTX> context(EVP_KDF_CTX_new(hkdf.get()), EVP_KDF_CTX_free);
  std::string digest = "SHA256";
  const std::array parameters{
      OSSL_PARAM_construct_utf8_string(OSSL_KDF_PARAM_DIGEST, digest.data(), 0),
      octets(OSSL_KDF_PARAM_KEY, token), octets(OSSL_KDF_PARAM_INFO, kKeyInfo),
      OSSL_PARAM_construct_end()};
  require(context && EVP_KDF_derive(context.get(), key.data(), key.size(), parameters.data()) == 1);
}

}  // namespace

TlsContext::TlsContext(std::string_view token) {
  const ForkDelay delay;
  // OpenSSL's own clean-up at exit would pull its state from under threads that are still running.
  require(OPENSSL_init_ssl(OPENSSL_INIT_NO_ATEXIT, nullptr) == 1);
  derive_key(token, key_);
  context_.reset(SSL_CTX_new(TLS_method()), kDeleter<SSL_CTX_free>);
  SSL_CTX* const context = context_.get();
  require(context != nullptr && SSL_CTX_set_app_data(context, this) == 1 &&
          SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION) == 1 &&
          SSL_CTX_set_ciphersuites(context, "TLS_AES_128_GCM_SHA256") == 1 &&
          SSL_CTX_set_num_tickets(context, 0) == 1);
  SSL_CTX_clear_options(context, SSL_OP_ENABLE_MIDDLEBOX_COMPAT | SSL_OP_ALLOW_NO_DHE_KEX);
  SSL_CTX_set_session_cache_mode(context, SSL_SESS_CACHE_OFF);
  SSL_CTX_set_verify(context, SSL_VERIFY_PEER, nullptr);  // No certificate is trusted.
  SSL_CTX_set_default_read_buffer_len(context, kReadAheadBytes);
  SSL_CTX_set_mode(context, SSL_MODE_RELEASE_BUFFERS);  // Or every idle link would keep its own.
  SSL_CTX_set_psk_use_session_callback(
      context, [](SSL* ssl, const EVP_MD*, const unsigned char** identity, std::size_t* size,
                  SSL_SESSION** session) {
        *identity = reinterpret_cast<const unsigned char*>(kIdentity.data());
        *size = kIdentity.size();
        *session = new_session(ssl);
        return *session != nullptr ? 1 : 0;
      });
  SSL_CTX_set_psk_find_session_callback(context, [](SSL* ssl, const unsigned char* identity,
                                                    std::size_t size, SSL_SESSION** session) {
    const bool is_ours =
        kIdentity == std::string_view(reinterpret_cast<const char*>(identity), size);
    *session = is_ours ? new_session(ssl) : nullptr;
    return *session != nullptr ? 1 : 0;
  });

  method_.reset(BIO_meth_new(BIO_TYPE_SOURCE_SINK, "oxcart"), BIO_meth_free);
  require(method_ != nullptr);
  BIO_meth_set_read_ex(method_.get(), Tls::on_read);
  BIO_meth_set_write_ex(method_.get(), Tls::on_write);
  BIO_meth_set_ctrl(method_.get(), [](BIO*, int command, long, void*) {
    return command == BIO_CTRL_FLUSH ? 1L : 0L;
  });
}

TlsContext::~TlsContext() { OPENSSL_cleanse(key_.data(), key_.size()); }

SSL_SESSION* TlsContext::new_session(SSL* ssl) {
  const auto& key = static_cast<TlsContext*>(SSL_CTX_get_app_data(SSL_get_SSL_CTX(ssl)))->key_;
  SSL_SESSION* session = SSL_SESSION_new();
  if (session != nullptr && SSL_SESSION_set1_master_key(session, key.data(), key.size()) == 1 &&
      SSL_SESSION_set_cipher(session, SSL_CIPHER_find(ssl, kAes128GcmSha256.data())) == 1 &&
      SSL_SESSION_set_protocol_version(session, TLS1_3_VERSION) == 1) {
    return session;
  }
  SSL_SESSION_free(session);
  return nullptr;
}

Tls::Tls(std::shared_ptr<const TlsContext> context, bool is_server, Source source,
         std::uint64_t records_per_key)
    : context_(std::move(context)), records_per_key_(records_per_key), source_(std::move(source)) {
  const ForkDelay delay;
  ssl_.reset(SSL_new(context_->context_.get()), kDeleter<SSL_free>);
  require(ssl_ != nullptr);
  BIO* const bio = BIO_new(context_->method_.get());
  require(bio != nullptr);
  BIO_set_data(bio, this);
  BIO_set_init(bio, 1);
  SSL_set_bio(ssl_.get(), bio, bio);
  if (is_server) {
    // It asks for no certificate, and has none, so the key is the only way in.
    SSL_set_verify(ssl_.get(), SSL_VERIFY_NONE, nullptr);
    SSL_set_accept_state(ssl_.get());
  } else {
    SSL_set_connect_state(ssl_.get());
  }
}

int Tls::on_read(BIO* bio, char* into, std::size_t size, std::size_t* count) {
  Tls& self = *static_cast<Tls*>(BIO_get_data(bio));
  BIO_clear_retry_flags(bio);
  *count = 0;
  try {
    *count = self.source_({into, size});
  } catch (...) {
    self.failure_ = std::current_exception();
  }
  self.starved_ = *count == 0;
  if (self.starved_) BIO_set_retry_read(bio);
  return *count > 0 ? 1 : 0;
}

int Tls::on_write(BIO* bio, const char* bytes, std::size_t size, std::size_t* count) {
  Tls& self = *static_cast<Tls*>(BIO_get_data(bio));
  try {
    self.output_.append(bytes, size);
  } catch (...) {
    self.failure_ = std::current_exception();
    return 0;
  }
  *count = size;
  return 1;
}

// `SSL_get_error` would take an error that the host program left in the queue for one of ours.
bool Tls::needs_input() {
  if (failure_) std::rethrow_exception(failure_);
  return std::exchange(starved_, false);
}

bool Tls::handshake() {
  const ForkDelay delay;
  if (SSL_do_handshake(ssl_.get()) != 1) {
    if (needs_input()) return false;
    throw AuthFailed("the two peers do not have the same token (TLS: " + take_reason() + ")");
  }
  if (SSL_session_reused(ssl_.get()) != 1) throw AuthFailed("the other end proved no token");
  return true;
}

void Tls::read_ahead_from(Source source) {
  source_ = std::move(source);
  SSL_set_read_ahead(ssl_.get(), 1);
}

std::size_t Tls::read(std::span<char> into) {
  const ForkDelay delay;
  std::size_t count = 0;
  if (SSL_read_ex(ssl_.get(), into.data(), into.size(), &count) == 1) return count;
  if (needs_input()) return 0;
  throw StreamEnded("TLS failed: " + take_reason());
}

void Tls::write(std::string_view bytes) {
  if (bytes.empty()) return;
  constexpr std::size_t kRecordOverhead = 22;
  const std::size_t records = 1 + bytes.size() / kRecordBytes;
  output_.reserve(output_.size() + bytes.size() + records * kRecordOverhead);
  records_ += records;
  const ForkDelay delay;
  const bool has_key =
      records_ < records_per_key_ ||
      (records_ = 0, SSL_key_update(ssl_.get(), SSL_KEY_UPDATE_NOT_REQUESTED) == 1);
  std::size_t count = 0;
  if (!has_key || SSL_write_ex(ssl_.get(), bytes.data(), bytes.size(), &count) != 1) {
    throw StreamEnded("TLS failed: " + take_reason());
  }
}

}  // namespace oxcart::rpc
