#pragma once

#include <memory>
#include <stdexcept>
#include <utility>

#include "oxcart/tree/detail/framework.h"

namespace oxcart::test {

/// A framework whose one mode is `gradients`, and which lets a copy use three threads.
class FakeFramework final : public Framework {
 public:
  struct Failure : std::runtime_error {
    Failure() : runtime_error("the message, and a backtrace") {}
  };

  /// The fake is the program's framework while this lives.
  class Installed {
   public:
    Installed() {
      static FakeFramework& fake = *new FakeFramework;
      install(fake);
    }
    Installed(const Installed&) = delete;
    Installed& operator=(const Installed&) = delete;
    ~Installed() { install(previous_); }

   private:
    Framework& previous_ = current();
  };

  static inline thread_local bool gradients = true;
  static inline thread_local bool is_worker = false;

  void start_worker() override { is_worker = true; }
  void before_handler() override { gradients = false; }
  bool set_gradients(bool enabled) override { return std::exchange(gradients, enabled); }
  std::unique_ptr<ThreadModes> copy_modes() override { return std::make_unique<Modes>(); }
  std::int64_t thread_count() override { return 3; }
  std::optional<std::string> message_of(const std::exception& thrown) override {
    if (dynamic_cast<const Failure*>(&thrown) == nullptr) return std::nullopt;
    return "the message";
  }

 private:
  struct Modes final : ThreadModes {
    void swap_with_thread() override { std::swap(held, gradients); }
    bool held = gradients;
  };
};

}  // namespace oxcart::test
