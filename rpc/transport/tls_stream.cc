#include <algorithm>
#include <utility>

#include "oxcart/base/mutex.h"
#include "transport/byte_stream.h"
#include "transport/tls.h"

namespace oxcart::rpc {
namespace {

class TlsStream final : public ByteStream {
 public:
  TlsStream(std::unique_ptr<ByteStream> socket, std::unique_ptr<Tls> tls)
      : socket_(std::move(socket)), tls_(std::move(tls)) {
    tls_->read_ahead_from([this](std::span<char> into) { return socket_->read(into); });
  }

  std::string_view transport() const override { return socket_->transport(); }
  int fd() const override { return socket_->fd(); }
  bool is_socket() const override { return true; }

  void on_readable() override { socket_->on_readable(); }
  bool has_input() const override { return !drained_ || socket_->has_input(); }
  bool arm() override { return drained_ && socket_->arm(); }

  std::size_t read(std::span<char> into) override {
    if (drained_) {  // A read that finds nothing must not wait for a writer to encrypt.
      socket_->read({});
      if (!socket_->has_input()) return 0;
    }
    const Lock lock(mutex_);
    const std::size_t count = tls_->read(into);
    drained_ = count == 0;
    return count;
  }

  std::size_t write(std::span<const std::string_view> pieces) override {
    const Lock lock(mutex_);
    if (!send_output()) return 0;
    std::size_t taken = 0;
    for (const std::string_view piece : pieces) {
      const std::string_view part = piece.substr(0, kBytesPerWrite - taken);
      taken += part.size();
      encrypt(part);
    }
    tls_->write(joined_);
    joined_.clear();
    try {
      send_output();
    } catch (const StreamEnded&) {  // NOLINT(bugprone-empty-catch)
      // Some records may have left, so the bytes must count as taken. `flush` fails likewise.
    }
    return taken;
  }

  bool flush() override {
    const Lock lock(mutex_);
    return send_output();
  }

 private:
  // Ciphertext of this size is still in the cache when the kernel copies it.
  static constexpr std::size_t kBytesPerWrite = kMaxContentBytes + Tls::kRecordBytes;
  static constexpr std::size_t kMaxJoinedBytes = 4096;

  // Small pieces share a record.
  void encrypt(std::string_view bytes) OXCART_REQUIRES(mutex_) {
    if (bytes.size() <= kMaxJoinedBytes) {
      joined_ += bytes;
      return;
    }
    tls_->write(joined_);
    joined_.clear();
    tls_->write(bytes);
  }

  bool send_output() OXCART_REQUIRES(mutex_) {
    std::string& output = tls_->output();
    while (sent_ < output.size()) {
      const std::string_view rest = std::string_view(output).substr(sent_);
      const std::size_t count = socket_->write({&rest, 1});
      if (count == 0) return false;
      sent_ += count;
    }
    // A large buffer is kept only while large writes follow each other.
    const bool was_small = sent_ > 0 && sent_ <= kMaxJoinedBytes;
    output.clear();
    if (was_small && output.capacity() > Tls::kRecordBytes) {
      output.shrink_to_fit();
      joined_.shrink_to_fit();
    }
    sent_ = 0;
    return true;
  }

  const std::unique_ptr<ByteStream> socket_;
  bool drained_ = false;  // The handshake may have left input behind.

  Mutex mutex_;  // OpenSSL lets one thread use a connection at a time.
  const std::unique_ptr<Tls> tls_ OXCART_PT_GUARDED_BY(mutex_);
  std::string joined_ OXCART_GUARDED_BY(mutex_);
  std::size_t sent_ OXCART_GUARDED_BY(mutex_) = 0;
};

}  // namespace

std::unique_ptr<ByteStream> make_tls_stream(std::unique_ptr<ByteStream> socket,
                                            std::unique_ptr<Tls> tls) {
  return std::make_unique<TlsStream>(std::move(socket), std::move(tls));
}

}  // namespace oxcart::rpc
