#include "oxcart/base/fd.h"

#include <pthread.h>
#include <sys/resource.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <mutex>
#include <string>
#include <system_error>
#include <unordered_set>

namespace oxcart {
namespace {

// Process-wide, as fork handlers are. Never destroyed, because threads may outlive `main`.
struct Registry {
  std::mutex mutex;
  std::unordered_set<int> open;
  std::atomic<std::uint32_t> generation{0};
};

Registry& registry();

void close_all_in_child() {
  Registry& all = registry();
  for (const int fd : all.open) close(fd);
  all.open.clear();
  ++all.generation;
  all.mutex.unlock();
}

Registry& registry() {
  static Registry* const instance = [] {
    pthread_atfork([] { registry().mutex.lock(); }, [] { registry().mutex.unlock(); },
                   close_all_in_child);
    return new Registry;
  }();
  return *instance;
}

}  // namespace

void throw_errno(std::string_view action) {
  const int code = errno;
  throw std::system_error(code, std::generic_category(), std::string(action));
}

std::uint32_t fork_generation() { return registry().generation.load(std::memory_order_relaxed); }

std::uint64_t descriptor_limit() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) throw_errno("getrlimit");
  return limit.rlim_cur;
}

Fd::Fd(int fd, std::string_view action) : fd_(fd) {
  if (fd < 0) throw_errno(action);
  generation_ = fork_generation();
  const std::scoped_lock lock(registry().mutex);
  registry().open.insert(fd);
}

Fd::~Fd() {
  if (fd_ < 0 || generation_ != fork_generation()) return;
  const std::scoped_lock lock(registry().mutex);
  registry().open.erase(fd_);
  close(fd_);
}

}  // namespace oxcart
