#include "net/listener.h"

#include <unistd.h>

#include <filesystem>
#include <utility>

#include "net/socket.h"

namespace oxcart::rpc {

Listener::Listener(Loop& loop, Fd socket, const std::string& socket_file, OnAccept on_accept,
                   OnShortage on_shortage)
    : loop_(loop),
      socket_(std::move(socket)),
      on_accept_(std::move(on_accept)),
      on_shortage_(std::move(on_shortage)) {
  // The working directory may have changed by the time that the file is removed.
  if (!socket_file.empty()) socket_file_ = std::filesystem::absolute(socket_file);
  watch();
}

Listener::~Listener() {
  if (!socket_file_.empty()) unlink(socket_file_.c_str());
}

void Listener::watch() {
  watch_.emplace(loop_, socket_.get(), UV_READABLE, [this] { accept(); });
}

void Listener::accept() {
  try {
    if (Fd socket = accept_from(socket_)) on_accept_(std::move(socket));
  } catch (const std::exception& error) {
    // The connection stays in the kernel's queue until there is room.
    on_shortage_(error.what());
    watch_.reset();
    pause_.emplace(loop_, std::chrono::milliseconds(10), [this] { watch(); });
  }
}

}  // namespace oxcart::rpc
