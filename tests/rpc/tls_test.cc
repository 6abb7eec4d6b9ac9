// TLS on its own: against itself, and against plain OpenSSL.

#include "transport/tls.h"

#include <openssl/err.h>
#include <openssl/ssl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <utility>

#include "protocol/handshake.h"
#include "support.h"
#include "transport/byte_stream.h"

namespace oxcart::rpc {
namespace {

// HKDF-SHA256 of `kToken`, from Python:
//   hmac.digest(hmac.digest(bytes(32), token, "sha256"), b"oxcart token v1\x01", "sha256").hex()
constexpr std::string_view kKey =
    "f1b4dfb6060968b484305e9ee94836b345b80b44eb86bae633f5ea095fdd3202";

/// Oxcart's end, with its ciphertext in strings.
struct End {
  End(std::string_view token, bool is_server, std::uint64_t records_per_key = Tls::kRecordsPerKey)
      : tls(std::make_shared<TlsContext>(token), is_server, source(), records_per_key) {}

  Tls::Source source() {
    return [this](std::span<char> into) {
      const std::size_t count = input.copy(into.data(), into.size());
      input.erase(0, count);
      return count;
    };
  }

  void advance() {
    try {
      if (!is_up && failure.empty()) is_up = tls.handshake();
    } catch (const AuthFailed& error) {
      failure = error.what();
    }
  }

  void give(std::string_view bytes) { input += bytes; }
  std::string take() { return std::exchange(tls.output(), {}); }
  std::string read() {
    std::string bytes(1000, '\0');
    bytes.resize(tls.read(bytes));
    return bytes;
  }

  std::string input;
  Tls tls;
  bool is_up = false;
  std::string failure;
};

/// An end that shares no code with Oxcart's. It has neither a key nor a certificate until told.
class Plain {
 public:
  explicit Plain(bool is_server, int newest_version = TLS1_3_VERSION) {
    SSL_set_bio(ssl(), BIO_new(BIO_s_mem()), BIO_new(BIO_s_mem()));
    SSL_set_max_proto_version(ssl(), newest_version);
    SSL_set_ciphersuites(ssl(), "TLS_AES_128_GCM_SHA256");
    SSL_set_app_data(ssl(), this);
    SSL_set_msg_callback(
        ssl(), [](int, int, int type, const void* bytes, std::size_t, SSL* own, void*) {
          if (type == SSL3_RT_HANDSHAKE && *static_cast<const char*>(bytes) == SSL3_MT_KEY_UPDATE) {
            ++of(own).key_updates;
          }
        });
    (is_server ? SSL_set_accept_state : SSL_set_connect_state)(ssl());
  }

  void use_key(std::string identity = "oxcart") {
    identity_ = std::move(identity);
    SSL_set_psk_client_callback(
        ssl(), [](SSL* own, const char*, char* name, unsigned room, unsigned char* key, unsigned) {
          name[of(own).identity_.copy(name, room - 1)] = '\0';
          return copy_key(key);
        });
    SSL_set_psk_server_callback(ssl(),
                                [](SSL* own, const char* name, unsigned char* key, unsigned) {
                                  return of(own).identity_ == name ? copy_key(key) : 0;
                                });
  }

  void use_certificate() {
    const std::shared_ptr<EVP_PKEY> key(EVP_PKEY_Q_keygen(nullptr, nullptr, "ED25519"),
                                        EVP_PKEY_free);
    const std::shared_ptr<X509> certificate(X509_new(), X509_free);
    X509_gmtime_adj(X509_getm_notBefore(certificate.get()), -3600);
    X509_gmtime_adj(X509_getm_notAfter(certificate.get()), 3600);
    X509_set_pubkey(certificate.get(), key.get());
    ASSERT_GT(X509_sign(certificate.get(), key.get(), nullptr), 0);
    ASSERT_EQ(SSL_use_cert_and_key(ssl(), certificate.get(), key.get(), nullptr, 1), 1);
  }

  void advance() {
    is_up = SSL_do_handshake(ssl()) == 1;
    ERR_clear_error();
  }

  void give(const std::string& bytes) {
    BIO_write(SSL_get_rbio(ssl()), bytes.data(), static_cast<int>(bytes.size()));
  }

  std::string take() {
    std::string bytes(BIO_ctrl_pending(SSL_get_wbio(ssl())), '\0');
    BIO_read(SSL_get_wbio(ssl()), bytes.data(), static_cast<int>(bytes.size()));
    return bytes;
  }

  std::string read() {
    std::string bytes(1000, '\0');
    bytes.resize(std::max(SSL_read(ssl(), bytes.data(), 1000), 0));
    return bytes;
  }

  SSL* ssl() { return ssl_.get(); }

  bool is_up = false;
  int key_updates = 0;

 private:
  static Plain& of(SSL* own) { return *static_cast<Plain*>(SSL_get_app_data(own)); }
  static unsigned copy_key(unsigned char* into) {
    return static_cast<unsigned>(hex(kKey).copy(reinterpret_cast<char*>(into), 32));
  }

  std::shared_ptr<SSL_CTX> context_{SSL_CTX_new(TLS_method()), SSL_CTX_free};
  std::shared_ptr<SSL> ssl_{SSL_new(context_.get()), SSL_free};
  std::string identity_;
};

template <typename A, typename B>
void shake_hands(A& a, B& b) {
  for (int round = 0; round < 4; ++round) {
    a.advance();
    b.give(a.take());
    b.advance();
    a.give(b.take());
  }
}

TEST(Tls, SpeaksToPlainOpenSslThatHasTheKnownKeyAndIdentity) {
  for (const bool is_server : {true, false}) {
    End own(kToken, is_server);
    Plain other(!is_server);
    other.use_key();
    shake_hands(own, other);
    ASSERT_TRUE(own.is_up && other.is_up) << own.failure;
    EXPECT_STREQ(SSL_get_version(other.ssl()), "TLSv1.3");
    EXPECT_NE(SSL_get_negotiated_group(other.ssl()), NID_undef);  // The keys are fresh.
    own.tls.write("ping");
    other.give(own.take());
    EXPECT_EQ(other.read(), "ping");
    SSL_write(other.ssl(), "pong", 4);
    own.give(other.take());
    EXPECT_EQ(own.read(), "pong");
  }
}

TEST(Tls, FailsAtBothEndsWithAWrongToken) {
  End server(kToken, true);
  End client(std::string(kToken) + "!", false);
  shake_hands(client, server);
  for (const End* end : {&server, &client}) {
    EXPECT_CONTAINS(end->failure, "do not have the same token");
    EXPECT_EQ(end->failure.find(kToken), std::string::npos);
  }
  EXPECT_EQ(ERR_peek_error(), 0);
}

TEST(Tls, RefusesAServerThatOffersOnlyACertificate) {
  End client(kToken, false);
  Plain server(true);
  server.use_certificate();
  shake_hands(client, server);
  EXPECT_CONTAINS(client.failure, "certificate verify failed");
  EXPECT_FALSE(server.is_up);
}

TEST(Tls, RefusesAClientWithNoKeyOrAnotherIdentity) {
  for (const bool has_key : {false, true}) {
    End server(kToken, true);
    Plain client(false);
    if (has_key) client.use_key("oxcart2");
    shake_hands(client, server);
    EXPECT_NE(server.failure, "");
    EXPECT_FALSE(client.is_up);
  }
}

TEST(Tls, RefusesAnOldVersionEvenWithTheKey) {
  for (const bool is_server : {true, false}) {
    End own(kToken, is_server);
    Plain other(!is_server, TLS1_2_VERSION);
    other.use_key();
    shake_hands(own, other);
    EXPECT_CONTAINS(own.failure, "protocol");
    EXPECT_FALSE(other.is_up);
  }
}

TEST(Tls, RefusesARecordedConnection) {
  End client(kToken, false);
  End server(kToken, true);
  std::string recording;
  for (int round = 0; round < 2; ++round) {
    client.advance();
    recording += client.tls.output();
    server.give(client.take());
    server.advance();
    client.give(server.take());
  }
  ASSERT_TRUE(server.is_up);
  End later(kToken, true);
  later.give(recording);
  later.advance();
  EXPECT_NE(later.failure, "");
}

TEST(Tls, GivesNothingOfARecordWithAFlippedBit) {
  constexpr std::size_t kRecordBytes = 5 + 6 + 1 + 16;  // A header, the text, its type and a tag.
  for (std::size_t at = 0; at < kRecordBytes; ++at) {
    End server(kToken, true);
    End client(kToken, false);
    shake_hands(client, server);
    server.tls.read_ahead_from(server.source());
    client.tls.write("secret");
    ASSERT_EQ(client.tls.output().size(), kRecordBytes);
    client.tls.write(noise(1000));  // For a length that has grown.
    std::string bytes = client.take();
    bytes[at] ^= 1;
    server.give(bytes);
    EXPECT_CONTAINS(thrown<StreamEnded>([&] { server.read(); }), "TLS failed") << "byte " << at;
  }
}

TEST(Tls, ChangesItsKeyAfterSoManyRecords) {
  End own(kToken, true, /*records_per_key=*/4);
  Plain other(false);
  other.use_key();
  shake_hands(own, other);
  for (int i = 0; i < 20; ++i) {
    own.tls.write(std::to_string(i));
    other.give(own.take());
    ASSERT_EQ(other.read(), std::to_string(i));
  }
  EXPECT_EQ(other.key_updates, 5);
}

TEST(Tls, ReadsOnThroughTheOtherEndsKeyUpdates) {
  End server(kToken, true, /*records_per_key=*/1);
  End client(kToken, false, /*records_per_key=*/1);
  shake_hands(client, server);
  for (const auto& [from, to] : {std::pair(&client, &server), std::pair(&server, &client)}) {
    to->tls.read_ahead_from(to->source());
    for (int i = 0; i < 100; ++i) from->tls.write(std::to_string(i));
    to->give(from->take());
    for (int i = 0; i < 100; ++i) ASSERT_EQ(to->read(), std::to_string(i));
    EXPECT_EQ(to->read(), "");
  }
}

// What has reached the other end may be acknowledged when the stream resumes.
TEST(Tls, CountsBytesAsTakenWhenTheSocketFailsPartWayThroughThem) {
  class FailingSocket final : public ByteStream {
   public:
    std::string_view transport() const override { return "tcp"; }
    int fd() const override { return -1; }
    bool is_socket() const override { return true; }
    void on_readable() override {}
    bool has_input() const override { return false; }
    std::size_t read(std::span<char> /*into*/) override { return 0; }
    bool arm() override { return true; }
    std::size_t write(std::span<const std::string_view> pieces) override {
      if (std::exchange(has_written_, true)) throw StreamEnded("reset");
      return pieces.front().size() - 1;
    }

   private:
    bool has_written_ = false;
  };
  End server(kToken, true);
  auto client =
      std::make_unique<Tls>(std::make_shared<TlsContext>(kToken), false, [&](std::span<char> into) {
        const std::size_t count = server.tls.output().copy(into.data(), into.size());
        server.tls.output().erase(0, count);
        return count;
      });
  for (; !client->handshake(); server.advance()) server.give(std::exchange(client->output(), {}));
  client->output().clear();
  const auto stream = make_tls_stream(std::make_unique<FailingSocket>(), std::move(client));
  const std::string bytes = noise(3 * Tls::kRecordBytes);
  EXPECT_EQ(stream->write(std::array<std::string_view, 1>{bytes}), bytes.size());
  EXPECT_THROW(stream->flush(), StreamEnded);
}

TEST(Tls, IsNeverInsideOpenSslAtAFork) {
  std::atomic<bool> has_entered = false;
  std::atomic<bool> has_left = false;
  Tls tls(std::make_shared<TlsContext>(kToken), true, [&](std::span<char> /*into*/) {
    has_entered = true;
    std::this_thread::sleep_for(100ms);
    has_left = true;
    return std::size_t{0};
  });
  const std::jthread other([&](const std::stop_token& stop) {
    tls.handshake();
    // To the thread sanitizer, a thread that ended before the fork is one that the child leaked.
    while (!stop.stop_requested()) std::this_thread::sleep_for(1ms);
  });
  ASSERT_TRUE(eventually([&] { return has_entered.load(); }));
  const pid_t child = fork();
  if (child == 0) _exit(has_left ? 0 : 1);
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}

}  // namespace
}  // namespace oxcart::rpc
