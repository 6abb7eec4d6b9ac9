#include "topics/snapshot.h"

#include <fmt/format.h>
#include <sys/stat.h>
#include <unistd.h>

#include <new>
#include <string>
#include <utility>

#include "oxcart/base/random.h"
#include "oxcart/tree/detail/bytes.h"

namespace oxcart {
namespace {

std::string file_name(std::string_view label) { return fmt::format("oxcart-topic-{}", label); }
std::string file_name(std::uint64_t nonce) { return file_name(fmt::format("{:016x}", nonce)); }

std::uint64_t aligned(std::uint64_t offset) { return (offset + 63) / 64 * 64; }

rpc::Block copy_of(std::string_view bytes) {
  constexpr std::align_val_t kAlignment{64};
  const std::shared_ptr<char> data(static_cast<char*>(operator new(bytes.size(), kAlignment)),
                                   [](char* start) { operator delete(start, kAlignment); });
  return {data, bytes.copy(data.get(), bytes.size())};
}

template <typename Write>
std::shared_ptr<const Snapshot> make_snapshot(const Write& write) {
  const std::uint64_t nonce = random_id();
  auto file = std::make_unique<SharedFile>(file_name(nonce));
  write(*file);
  file->seal();
  return std::make_shared<Snapshot>(std::move(file), nonce);
}

}  // namespace

std::shared_ptr<const Snapshot> Snapshot::of(const rpc::Payload& payload) {
  std::string head;
  put_string(head, payload.schema);
  put_string(head, payload.body);
  put_count(head, payload.blocks.size());
  for (const std::string_view block : payload.blocks) put_count(head, block.size());
  return make_snapshot([&](const SharedFile& file) {
    file.write(0, head);
    std::uint64_t end = head.size();
    for (const std::string_view block : payload.blocks) {
      file.write(aligned(end), block);
      end = aligned(end) + block.size();
    }
  });
}

std::shared_ptr<const Snapshot> Snapshot::from_bytes(std::string_view bytes) {
  return make_snapshot([bytes](const SharedFile& file) { file.write(0, bytes); });
}

std::shared_ptr<const Snapshot> Snapshot::open(const Locator& locator) {
  auto file = SharedFile::open_sealed(locator.process, locator.fd, file_name(locator.nonce));
  return file ? std::make_shared<Snapshot>(std::move(file), locator.nonce) : nullptr;
}

std::shared_ptr<const Snapshot> Snapshot::blank(std::uint64_t size, std::string_view label) {
  auto file = std::make_unique<SharedFile>(file_name(label));
  file->write(size - 1, std::string(1, '\0'));
  return std::make_shared<Snapshot>(std::move(file), 0);
}

// The mapping is private, but shows the file's own pages as long as nobody writes through it.
void Snapshot::fill(std::uint64_t offset, std::string_view piece) const {
  file_->write(offset, piece);
  if (offset + piece.size() == shared_.size) file_->seal();
}

std::shared_ptr<const Snapshot> Snapshot::open_own(const Locator& locator, std::string_view label) {
  auto file = SharedFile::open_sealed(locator.process, locator.fd, file_name(label));
  struct stat status{};
  if (!file || fstat(file->fd(), &status) != 0 || status.st_uid != geteuid()) return nullptr;
  return std::make_shared<Snapshot>(std::move(file), 0);
}

Snapshot::Snapshot(std::unique_ptr<SharedFile> file, std::uint64_t nonce)
    : file_(std::move(file)), nonce_(nonce), shared_{file_->map_privately(), file_->size()} {}

// A large one stays mapped: the subscribers of a host share its pages, and may all close at once.
std::shared_ptr<const Snapshot> Snapshot::without_file() const {
  constexpr std::size_t kLargestCopied = 64 << 20;
  return std::make_shared<Snapshot>(shared_.size <= kLargestCopied ? copy_of(bytes()) : shared_);
}

Snapshot::Locator Snapshot::locator() const {
  return {static_cast<std::uint64_t>(getpid()), static_cast<std::uint64_t>(file_->fd()), nonce_};
}

rpc::Message Snapshot::message() const {
  ByteReader in(bytes());
  rpc::Message message;
  message.schema = std::make_shared<std::string>(in.take_string());
  message.body = in.take_string();
  for (std::uint64_t left = in.take_length(); left > 0; --left) {
    message.blocks.push_back({nullptr, in.take_count()});
  }
  if (message.blocks.empty()) return message;

  const rpc::Block own =
      file_ ? rpc::Block{file_->map_privately(), shared_.size} : copy_of(bytes());
  std::uint64_t end = own.size - in.left();
  for (rpc::Block& block : message.blocks) {
    const std::uint64_t start = aligned(end);
    end = start + block.size;
    if (end > own.size) throw_malformed("a block lies beyond its topic's value");
    block.data = {own.data, own.data.get() + start};
  }
  return message;
}

}  // namespace oxcart
