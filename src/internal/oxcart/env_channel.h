#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "oxcart/rpc/clock.h"
#include "oxcart/rpc/yield_policy.h"

// What a pool of environments shares with its worker processes: one batch, whose layout is the
// users' business, and a slot for each env that holds one command or one answer. Either may carry a
// note of any size. An env's part of the batch is the worker's from its command until its answer.
//
// Each end is for one thread at a time. A worker may be killed at any instruction.

namespace oxcart {

class ChannelMemory;

/// The pool's end.
class EnvChannel {
 public:
  /// The env that a worker owes an answer for, and how long it has shown no sign of life.
  struct Stall {
    std::size_t env;
    bool started;
    rpc::Duration length;
  };

  /// Throws `std::system_error` if there is no memory for it, as does all that allocates. Unless
  /// `may_spin`, both ends sleep as soon as they have to wait.
  EnvChannel(std::size_t envs, std::size_t workers, bool may_spin = true);

  /// What a worker makes its `EnvWorkerChannel` from. It is closed on exec.
  int fd() const;
  /// The first of a worker's envs, and the one after its last.
  std::pair<std::size_t, std::size_t> envs_of(std::size_t worker) const;
  /// Makes the batch, once. It is zeroed, aligned to a page, and lives as long as the channel.
  void make_batch(std::size_t bytes);
  std::span<char> batch();

  /// Gives idle envs a command each, or throws and gives none. There is a note for each or for
  /// none. A worker carries out its commands in turn.
  void send(std::span<const std::size_t> envs, std::span<const std::string_view> notes = {});
  /// Waits until `count` envs have answered or one has failed. Returns false at `until`.
  bool wait(std::size_t count, rpc::TimePoint until);
  /// Returns the note of an env that has answered or failed, and makes it idle.
  std::string take(std::size_t env);

  /// The envs that are not idle.
  std::vector<std::size_t> busy() const;
  /// Earliest first.
  std::vector<std::size_t> answered() const;
  std::vector<std::size_t> failed() const;

  std::optional<Stall> stall(std::size_t worker) const;
  /// For a worker whose process has ended, so that another can take its place. Returns the envs
  /// that it left unanswered, which are now idle.
  std::vector<std::size_t> reset_worker(std::size_t worker);

 private:
  std::shared_ptr<ChannelMemory> memory_;
  rpc::YieldPolicy yields_;
};

/// A worker's end.
class EnvWorkerChannel {
 public:
  struct Command {
    std::size_t env;
    std::string note;
  };

  /// `fd` stays the caller's.
  EnvWorkerChannel(int fd, std::size_t worker);

  /// Empty until the pool has made it.
  std::span<char> batch();

  /// Waits for a command, which then needs one `answer` or `fail`.
  Command next();
  void answer(std::string_view note = {});
  /// Like `answer`, but ends the pool's wait at once.
  void fail(std::string_view note);

  /// Time counts towards no `Stall` from here to `restart_clock`, or to the end of this command.
  void stop_clock();
  void restart_clock();

 private:
  void finish(bool has_failed, std::string_view note);

  std::shared_ptr<ChannelMemory> memory_;
  const std::size_t worker_;
  std::uint64_t commands_taken_ = 0;
  std::optional<std::size_t> current_;
  rpc::YieldPolicy yields_;
};

}  // namespace oxcart
