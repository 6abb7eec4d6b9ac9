#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <filesystem>
#include <stdexcept>
#include <string>
#include <vector>

#include "oxcart/base/future_state.h"
#include "oxcart/base/mutex.h"
#include "oxcart/base/shared_file.h"

namespace oxcart {
namespace {

class ManualFuture : public FutureState {
 public:
  bool wait(TimePoint /*until*/, Interrupt /*interrupt*/) override { return done(); }

  std::vector<Callback> end() {
    std::vector<Callback> due;
    const Lock lock(mutex_);
    mark_done(due);
    return due;
  }
};

TEST(FutureState, HandsOverEarlyCallbacksInOrderAndRunsLateOnesAtOnce) {
  std::vector<int> ran;
  ManualFuture future;
  future.on_done([&] { ran.push_back(1); });
  future.on_done([&] { ran.push_back(2); });
  EXPECT_FALSE(future.done());

  const auto due = future.end();
  EXPECT_TRUE(future.done());
  EXPECT_THAT(ran, testing::IsEmpty());
  for (const auto& callback : due) callback();
  // No lock is held, so a callback may add another.
  future.on_done([&] { future.on_done([&] { ran.push_back(3); }); });
  EXPECT_THAT(ran, testing::ElementsAre(1, 2, 3));
}

bool is_free(Mutex& mutex) OXCART_NO_THREAD_SAFETY_ANALYSIS {
  if (!mutex.try_lock()) return false;
  mutex.unlock();
  return true;
}

TEST(Unlock, TakesTheMutexBackWhenAnExceptionPasses) {
  Mutex mutex;
  const Lock lock(mutex);
  try {
    const Unlock unlocked(mutex);
    EXPECT_TRUE(is_free(mutex));
    throw std::runtime_error("interrupted");
  } catch (const std::runtime_error&) {
    EXPECT_FALSE(is_free(mutex));
  }
}

TEST(Fd, AForkedChildKeepsOnlyThoseThatAskForIt) {
  const Fd closed = make_memfd("closed", Fd::InChild::kClosed);
  const Fd kept = make_memfd("kept", Fd::InChild::kKept);
  // By name, since another fork handler may reuse the number of a closed one.
  const auto is_open = [](const Fd& fd, const std::string& name) {
    std::error_code ignored;
    const std::string link = "/proc/self/fd/" + std::to_string(fd.get());
    return std::filesystem::read_symlink(link, ignored).string().starts_with("/memfd:" + name);
  };
  ASSERT_TRUE(is_open(closed, "closed"));
  const pid_t child = fork();
  if (child == 0) _exit(!is_open(closed, "closed") && is_open(kept, "kept") ? 0 : 1);
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}

TEST(SharedFile, OpensOnlyASealedFileOfThatNameAndMapsItPrivately) {
  const SharedFile file("value");
  file.write(0, "abc");
  EXPECT_EQ(SharedFile::open_sealed(getpid(), file.fd(), "value"), nullptr);
  file.seal();
  EXPECT_EQ(SharedFile::open_sealed(getpid(), file.fd(), "other"), nullptr);
  const auto opened = SharedFile::open_sealed(getpid(), file.fd(), "value");
  ASSERT_NE(opened, nullptr);
  EXPECT_EQ(opened->size(), 3U);
  *opened->map_privately() = 'x';
  EXPECT_EQ(*opened->map_privately(), 'a');
}

}  // namespace
}  // namespace oxcart
