#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <stdexcept>
#include <string_view>

#include "oxcart/base/fd.h"
#include "protocol/content_reader.h"
#include "protocol/frame.h"
#include "transport/arena.h"
#include "transport/segment.h"
#include "transport/tls.h"

namespace oxcart::rpc {

/// The other end has gone, and all that it wrote has been read.
class StreamEnded : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// Ordered bytes in both directions. Nothing blocks. One thread may read while another writes.
class ByteStream {
 public:
  virtual ~ByteStream() = default;

  virtual std::string_view transport() const = 0;
  /// Readable when the other end has gone, or has written after `arm`.
  virtual int fd() const = 0;
  /// True when the bytes themselves pass through `fd()`. Then each write costs a system call,
  /// and room after a short one shows as `fd()` being writable, not readable.
  virtual bool is_socket() const = 0;

  /// Says that `fd()` was reported readable. On a socket it may be a guess.
  virtual void on_readable() = 0;
  /// Whether `read` is worth calling. It makes no system call.
  virtual bool has_input() const = 0;
  /// Returns 0 when nothing has arrived. Throws `StreamEnded`.
  virtual std::size_t read(std::span<char> into) = 0;
  /// Makes the next input show on `fd()`. Returns false if there is input already.
  virtual bool arm() = 0;
  /// How many bytes the other end has read in all, if it has gone and that is known.
  virtual std::optional<std::uint64_t> read_by_other_end() const { return std::nullopt; }
  /// Takes that back, if it spares the other end a system call.
  virtual void disarm() {}
  /// See `HeldBlocks::adopt`. Null unless there is shared memory.
  virtual Adopt adopter() { return nullptr; }

  /// Returns how many bytes were taken.
  virtual std::size_t write(std::span<const std::string_view> pieces) = 0;
  /// Returns false while some of those are still held back. They leave with later calls.
  virtual bool flush() { return true; }
  /// Where large blocks can be handed over, if anywhere.
  virtual Arena* arena() { return nullptr; }
};

/// `transport` is "tcp" or "unix". A read into no room loses nothing, and makes `has_input` exact.
std::unique_ptr<ByteStream> make_socket_stream(Fd socket, std::string_view transport);

/// `tls` has finished its handshake on `socket`.
std::unique_ptr<ByteStream> make_tls_stream(std::unique_ptr<ByteStream> socket,
                                            std::unique_ptr<Tls> tls);

/// The Unix socket carries only wake-ups and, by closing, the news of the other end's death.
std::unique_ptr<ByteStream> make_shm_stream(Fd socket, std::shared_ptr<Segment> outbound,
                                            std::shared_ptr<Segment> inbound);

/// A stream that reads what it writes, for a peer's calls to itself.
std::unique_ptr<ByteStream> make_self_stream(std::uint64_t arena_bytes);

}  // namespace oxcart::rpc
