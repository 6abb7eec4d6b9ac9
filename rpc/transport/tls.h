#pragma once

#include <array>
#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>

struct bio_method_st;
struct bio_st;
struct ssl_ctx_st;
struct ssl_session_st;
struct ssl_st;

namespace oxcart::rpc {

/// TLS 1.3 with no certificates: both ends prove a key that is derived from the token, and agree
/// on fresh ones for each connection.
class TlsContext {
 public:
  /// Throws `std::runtime_error` if OpenSSL cannot offer that.
  explicit TlsContext(std::string_view token);
  TlsContext(const TlsContext&) = delete;
  TlsContext& operator=(const TlsContext&) = delete;
  ~TlsContext();

 private:
  friend class Tls;

  static ssl_session_st* new_session(ssl_st* ssl);

  std::array<unsigned char, 32> key_{};
  std::shared_ptr<ssl_ctx_st> context_;
  std::shared_ptr<bio_method_st> method_;
};

/// One connection's TLS, without I/O. One thread uses it at a time.
class Tls {
 public:
  /// Gives the ciphertext that has arrived, or 0 bytes. What it throws is passed on.
  using Source = std::function<std::size_t(std::span<char>)>;

  /// AES-GCM is safe for about three times as many (RFC 8446, 5.5).
  static constexpr std::uint64_t kRecordsPerKey = 1 << 23;
  static constexpr std::size_t kRecordBytes = 16 << 10;

  Tls(std::shared_ptr<const TlsContext> context, bool is_server, Source source,
      std::uint64_t records_per_key = kRecordsPerKey);
  Tls(const Tls&) = delete;
  Tls& operator=(const Tls&) = delete;

  /// Returns false when it needs more input. Throws `AuthFailed`; `output` then tells the other
  /// end.
  bool handshake();
  /// Until this call, no byte is taken from the source beyond the records that were asked for.
  void read_ahead_from(Source source);

  /// Returns 0 when it needs more input. Throws `StreamEnded` for a record that is not genuine.
  std::size_t read(std::span<char> into);
  void write(std::string_view bytes);
  /// The ciphertext to send. Its owner removes what has been sent.
  std::string& output() { return output_; }

 private:
  friend class TlsContext;

  static int on_read(bio_st* bio, char* into, std::size_t size, std::size_t* count);
  static int on_write(bio_st* bio, const char* bytes, std::size_t size, std::size_t* count);
  bool needs_input();

  const std::shared_ptr<const TlsContext> context_;
  const std::uint64_t records_per_key_;
  std::shared_ptr<ssl_st> ssl_;
  Source source_;
  std::string output_;
  std::exception_ptr failure_;  // It cannot be thrown through OpenSSL.
  bool starved_ = false;
  std::uint64_t records_ = 0;
};

}  // namespace oxcart::rpc
