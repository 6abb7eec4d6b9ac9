#include "replay/replay_file.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <openssl/evp.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <filesystem>
#include <stdexcept>
#include <utility>

#include "codec/decoder.h"
#include "codec/encoder.h"
#include "oxcart/base/fd.h"
#include "oxcart/base/random.h"
#include "oxcart/base/scope_exit.h"

namespace oxcart {
namespace {

constexpr std::string_view kReplayMagic = "OXREPLAY";
constexpr std::uint32_t kReplayVersion = 1;
constexpr std::int64_t kDigestBytes = 32;
// Of the rows that are written at a time. The replay is locked only to read their masses.
constexpr std::int64_t kChunkBytes = 1 << 20;
constexpr std::int64_t kMaxCounter = std::int64_t{1} << 61;

// The fixed part of the header, as it is in the file.
struct SavedOptions {
  std::int64_t capacity;
  std::int64_t window;  // 0 for none, like the ratio.
  std::int64_t min_size;
  double alpha;
  double samples_per_insert;
  std::int64_t length;  // 0 if nothing has been added.
};

[[noreturn]] void refuse_file(const std::string& why) { throw std::invalid_argument(why); }

std::int64_t record_bytes(const RowLayout& layout) {
  return layout.items() * std::int64_t{sizeof(double)} + layout.row_bytes();
}

std::int64_t rows_per_chunk(const RowLayout& layout) {
  return std::max<std::int64_t>(kChunkBytes / record_bytes(layout), 1);
}

void check_mass(double mass) {
  if (!(mass >= 0 && mass <= SumTree::kMaxMass)) refuse_file("a priority in it is damaged");
}

}  // namespace

// A file, and the SHA-256 of all that has passed.
class ReplayFile::Stream {
 public:
  Stream(const std::string& path, int flags, std::string action, Interrupt interrupt,
         mode_t mode = DEFFILEMODE)
      : action_(std::move(action)),
        interrupt_(interrupt),
        fd_(open(path.c_str(), flags | O_CLOEXEC, mode), action_) {
    struct stat status{};
    check(fstat(fd_.get(), &status));
    if (!S_ISREG(status.st_mode)) refuse_file("it is not a regular file");
    left_ = status.st_size;
    if (EVP_DigestInit_ex(hash_.get(), EVP_sha256(), nullptr) != 1) throw std::bad_alloc();
  }

  int fd() const { return fd_.get(); }
  std::int64_t left() const { return left_; }

  std::int64_t check(std::int64_t result) const {
    if (result < 0) throw_errno(action_);
    return result;
  }

  void write(std::string_view bytes) {
    pass(bytes);
    while (!bytes.empty()) {
      const ssize_t done = ::write(fd(), bytes.data(), bytes.size());
      if (done >= 0 || errno != EINTR) bytes.remove_prefix(check(done));
    }
  }

  /// It lasts until the next read.
  std::string_view read(std::int64_t size) {
    if (size > left_) refuse_file("it is cut short");
    left_ -= size;
    bytes_.resize(size);
    for (std::int64_t at = 0; at < size;) {
      const ssize_t done = ::read(fd(), &bytes_[at], size - at);
      if (done == 0) refuse_file("it is cut short");
      if (done > 0 || errno != EINTR) at += check(done);
    }
    pass(bytes_);
    return bytes_;
  }

  std::string digest() const {
    const Hash copy(EVP_MD_CTX_new(), EVP_MD_CTX_free);
    std::string bytes(kDigestBytes, '\0');
    if (!copy || EVP_MD_CTX_copy_ex(copy.get(), hash_.get()) != 1) throw std::bad_alloc();
    EVP_DigestFinal_ex(copy.get(), reinterpret_cast<unsigned char*>(bytes.data()), nullptr);
    return bytes;
  }

  void read_digest() {
    const std::string expected = digest();
    if (read(kDigestBytes) != expected) refuse_file("it is damaged: a checksum does not match");
  }

 private:
  using Hash = std::unique_ptr<EVP_MD_CTX, void (*)(EVP_MD_CTX*)>;

  void pass(std::string_view bytes) {
    EVP_DigestUpdate(hash_.get(), bytes.data(), bytes.size());
    if (interrupt_ == nullptr || Clock::now() < next_interrupt_) return;
    interrupt_();
    next_interrupt_ = Clock::now() + std::chrono::milliseconds(100);
  }

  const std::string action_;
  const Interrupt interrupt_;
  const Fd fd_;
  const Hash hash_{EVP_MD_CTX_new(), EVP_MD_CTX_free};
  std::int64_t left_ = 0;
  std::string bytes_;
  TimePoint next_interrupt_;
};

void ReplayFile::save(ReplayTable& table, const std::string& path, Interrupt interrupt) {
  const std::string action = fmt::format("cannot save the replay to '{}'", path);
  // A link stays one, and the file that it names is replaced.
  const std::filesystem::path target =
      std::filesystem::weakly_canonical(std::filesystem::current_path() / path);
  struct stat old{};
  const bool is_replaced = stat(target.c_str(), &old) == 0;
  if (is_replaced && !S_ISREG(old.st_mode)) refuse_file(action + ": it is not a regular file");

  const std::string partial = fmt::format("{}.{:08x}.partial", target.native(), random_id() >> 32);
  // Whoever opened it before its mode was narrowed could go on reading.
  const mode_t mode = is_replaced ? old.st_mode & ACCESSPERMS : DEFFILEMODE;
  Stream file(partial, O_WRONLY | O_CREAT | O_EXCL, action, interrupt, mode);
  const ScopeExit remove_partial([&] { unlink(partial.c_str()); });
  if (is_replaced) fchmod(file.fd(), mode);  // The umask has narrowed it.
  write(table, file);
  file.check(fsync(file.fd()));
  file.check(rename(partial.c_str(), target.c_str()));
  const Fd folder(open(target.parent_path().c_str(), O_RDONLY | O_CLOEXEC), action);
  fsync(folder.get());  // Some file systems refuse this, and the file is whole either way.
}

// Rows go from the oldest on, which is the order in which adding evicts them. So writers need only
// stay behind, and nothing has to be copied at the start.
void ReplayFile::write(ReplayTable& table, Stream& file) {
  Lock lock(table.mutex_);
  const ReplayTable::Counters counters = table.counters_;
  const RowStore* const store = counters.rows > 0 ? table.store_.get() : nullptr;
  std::int64_t row = store != nullptr ? table.oldest_row() : 0;
  const auto unsaved = table.unsaved_rows_.insert(table.unsaved_rows_.end(), row);
  lock.unlock();
  const ScopeExit release_rows([&] {
    const Lock relock(table.mutex_);
    table.unsaved_rows_.erase(unsaved);
    table.is_held_by_save_ = false;
    table.publish();
  });

  const ReplayOptions& options = table.options_;
  std::string header;
  put(header, SavedOptions{options.capacity, options.window.value_or(0), options.min_size,
                           options.alpha, options.samples_per_insert.value_or(0),
                           store != nullptr ? store->layout.length() : 0});
  put(header, counters);
  if (store != nullptr) {
    Encoder encoder(0);
    const rpc::Payload prototype = encoder.encode(store->layout.prototype());
    put_string(header, prototype.schema);
    put_string(header, prototype.body);
  }
  std::string bytes(kReplayMagic);
  put(bytes, kReplayVersion);
  put(bytes, static_cast<std::uint32_t>(header.size()));
  file.write(bytes + header);
  file.write(file.digest());

  while (row < counters.rows) {
    const RowLayout& layout = store->layout;
    const std::int64_t count = std::min(rows_per_chunk(layout), counters.rows - row);
    const std::int64_t items = layout.items();
    const std::int64_t stride = record_bytes(layout);
    bytes.resize(count * stride);
    for (std::int64_t i = 0; i < count; ++i) {
      std::memcpy(&bytes[(i + 1) * stride - layout.row_bytes()], store->row(row + i),
                  layout.row_bytes());
    }
    lock.lock();
    for (std::int64_t i = 0; i < count; ++i) {
      std::memcpy(&bytes[i * stride], store->tree.masses((row + i) % store->rows * items),
                  items * sizeof(double));
    }
    *unsaved = row += count;
    table.is_held_by_save_ = false;
    table.publish();
    lock.unlock();
    file.write(bytes);
  }
  file.write(file.digest());
}

std::shared_ptr<ReplayTable> ReplayFile::load(const std::string& path, Interrupt interrupt) {
  const std::string action = fmt::format("cannot load a replay from '{}'", path);
  const auto refusal = [&](const std::exception& error) {
    return std::invalid_argument(fmt::format("{}: {}", action, error.what()));
  };
  try {
    Stream file(path, O_RDONLY | O_NONBLOCK, action, interrupt);  // A pipe would block.
    return read(file);
  } catch (const std::invalid_argument& error) {
    throw refusal(error);
  } catch (const EncodeError& error) {
    throw refusal(error);
  } catch (const BatchError& error) {
    throw refusal(error);
  }
}

std::shared_ptr<ReplayTable> ReplayFile::read(Stream& file) {
  if (!kReplayMagic.starts_with(file.read(std::min(file.left(), std::ssize(kReplayMagic))))) {
    refuse_file("it is not a saved replay");
  }
  ByteReader start(file.read(2 * sizeof(std::uint32_t)));
  if (const auto version = start.take<std::uint32_t>(); version != kReplayVersion) {
    refuse_file(fmt::format("its format has the version {}, and this release reads only {}",
                            version, kReplayVersion));
  }
  const std::string header(file.read(start.take<std::uint32_t>()));
  file.read_digest();

  ByteReader in(header);
  const auto saved = in.take<SavedOptions>();
  const auto counters = in.take<ReplayTable::Counters>();
  const auto unless_zero = [](auto value) {
    return value != 0 ? std::optional(value) : std::nullopt;
  };
  const ReplayOptions options{saved.capacity, unless_zero(saved.window), saved.alpha,
                              saved.min_size, unless_zero(saved.samples_per_insert)};
  auto table = std::make_shared<ReplayTable>(options);
  check_mass(counters.highest_mass);
  for (const std::int64_t count : {counters.rows, counters.inserted, counters.sampled,
                                   counters.updated, counters.ignored, counters.first_id >> 1}) {
    if (count < 0 || count >= kMaxCounter) refuse_file("a counter in it is damaged");
  }

  std::unique_ptr<RowStore> store;
  if (counters.rows > 0) {
    rpc::Message prototype;
    prototype.schema = std::make_shared<std::string>(in.take_string());
    prototype.body = in.take_string();
    store = std::make_unique<RowStore>(RowLayout(decode(prototype, {}), options.window),
                                       options.capacity);
    if (saved.length != store->layout.length() || counters.rows >= kMaxCounter / saved.length) {
      refuse_file("its header is damaged");
    }
  }
  std::int64_t row = store ? std::max<std::int64_t>(counters.rows - store->rows, 0) : 0;
  const std::int64_t expected =
      (store ? (counters.rows - row) * record_bytes(store->layout) : 0) + kDigestBytes;
  if (file.left() != expected) {
    refuse_file(file.left() < expected ? "it is cut short" : "data follows its end");
  }

  std::vector<double> masses;
  while (row < counters.rows) {
    const RowLayout& layout = store->layout;
    const std::int64_t count = std::min(rows_per_chunk(layout), counters.rows - row);
    const std::int64_t items = layout.items();
    const char* record = file.read(count * record_bytes(layout)).data();
    masses.resize(count * items);
    for (std::int64_t i = 0; i < count; ++i, record += record_bytes(layout)) {
      std::memcpy(&masses[i * items], record, items * sizeof(double));
      std::memcpy(store->row(row + i), record + items * sizeof(double), layout.row_bytes());
    }
    std::ranges::for_each(masses, check_mass);
    store->set_masses(row, masses, 1);
    row += count;
  }
  file.read_digest();

  const Lock lock(table->mutex_);
  table->store_ = std::move(store);
  table->counters_ = counters;
  table->publish();
  return table;
}

}  // namespace oxcart
