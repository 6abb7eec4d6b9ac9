#pragma once

#include <functional>
#include <optional>
#include <string>

#include "net/loop.h"
#include "os/fd.h"

namespace oxcart::rpc {

/// Accepts connections, on the I/O thread.
class Listener {
 public:
  /// `socket_file`, unless empty, is removed with the listener.
  Listener(Loop& loop, Fd socket, const std::string& socket_file,
           std::function<void(Fd)> on_accept);
  Listener(const Listener&) = delete;
  Listener& operator=(const Listener&) = delete;
  ~Listener();

 private:
  void watch();
  void accept();

  Loop& loop_;
  Fd socket_;
  std::string socket_file_;
  std::function<void(Fd)> on_accept_;
  std::optional<Watch> watch_;
  std::optional<Timer> pause_;
};

}  // namespace oxcart::rpc
