#pragma once

#include "oxcart/tree/detail/framework.h"

namespace oxcart {

class LibtorchFramework final : public Framework {
 public:
  void start_worker() override;
  void before_handler() override;
  bool set_gradients(bool enabled) override;
  std::unique_ptr<ThreadModes> copy_modes() override;
  std::int64_t thread_count() override;
  std::optional<std::string> message_of(const std::exception& thrown) override;
};

}  // namespace oxcart
