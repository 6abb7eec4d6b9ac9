#pragma once

#include <functional>
#include <optional>
#include <string>

#include "net/loop.h"
#include "oxcart/base/fd.h"

namespace oxcart::rpc {

/// Accepts connections, on the I/O thread.
class Listener {
 public:
  using OnAccept = std::function<void(Fd)>;
  /// The process is out of descriptors or memory.
  using OnShortage = std::function<void(const std::string& error)>;

  /// `socket_file`, unless empty, is removed with the listener.
  Listener(Loop& loop, Fd socket, const std::string& socket_file, OnAccept on_accept,
           OnShortage on_shortage);
  Listener(const Listener&) = delete;
  Listener& operator=(const Listener&) = delete;
  ~Listener();

 private:
  void watch();
  void accept();

  Loop& loop_;
  Fd socket_;
  std::string socket_file_;
  OnAccept on_accept_;
  OnShortage on_shortage_;
  std::optional<Watch> watch_;
  std::optional<Timer> pause_;
};

}  // namespace oxcart::rpc
