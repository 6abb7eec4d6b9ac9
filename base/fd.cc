#include "oxcart/base/fd.h"

#include <pthread.h>
#include <sys/resource.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <string>
#include <system_error>
#include <unordered_set>

#include "oxcart/base/mutex.h"

namespace oxcart {
namespace {

// There is one for the process, as there are fork handlers. It is never destroyed, because threads
// may outlive `main`.
struct Descriptors {
  Mutex mutex;
  std::unordered_set<int> open OXCART_GUARDED_BY(mutex);
  std::atomic<std::uint32_t> generation{0};
};

Descriptors& descriptors();

// A fork holds the lock from one handler to the next, which Clang cannot follow.
void before_fork() OXCART_NO_THREAD_SAFETY_ANALYSIS { descriptors().mutex.lock(); }
void after_fork_in_parent() OXCART_NO_THREAD_SAFETY_ANALYSIS { descriptors().mutex.unlock(); }

void after_fork_in_child() OXCART_NO_THREAD_SAFETY_ANALYSIS {
  Descriptors& all = descriptors();
  for (const int fd : all.open) close(fd);
  all.open.clear();
  ++all.generation;
  all.mutex.unlock();
}

Descriptors& descriptors() {
  static Descriptors* const instance = [] {
    pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);
    return new Descriptors;
  }();
  return *instance;
}

}  // namespace

void throw_errno(std::string_view action) {
  const int code = errno;
  throw std::system_error(code, std::generic_category(), std::string(action));
}

std::uint32_t fork_generation() { return descriptors().generation.load(std::memory_order_relaxed); }

std::uint64_t descriptor_limit() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) throw_errno("getrlimit");
  return limit.rlim_cur;
}

void before_unseen_close() { const Lock lock(descriptors().mutex); }

Fd::Fd(int fd, std::string_view action, InChild in_child) : fd_(fd) {
  if (fd < 0) throw_errno(action);
  if (in_child == InChild::kKept) return;
  generation_ = fork_generation();
  Descriptors& all = descriptors();
  const Lock lock(all.mutex);
  all.open.insert(fd);
}

Fd::~Fd() {
  if (fd_ < 0 || (generation_ && *generation_ != fork_generation())) return;
  Descriptors& all = descriptors();
  const Lock lock(all.mutex);
  all.open.erase(fd_);
  close(fd_);
}

}  // namespace oxcart
