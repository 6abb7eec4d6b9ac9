#include "net/dialler.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "net/socket.h"

namespace oxcart::rpc {
namespace {

using namespace std::chrono_literals;

constexpr Duration kFirstBackoff = 5ms;
constexpr Duration kLongestBackoff = 500ms;
constexpr Duration kConnectWithin = 10s;

}  // namespace

Dialler::Dialler(Loop& loop, Admission& admission, Address address)
    : loop_(loop), admission_(admission), address_(std::move(address)), backoff_(kFirstBackoff) {
  dial();
}

void Dialler::dial() {
  try {
    endpoints_ = address_.is_unix() ? std::vector{Endpoint::of_path(address_.path)}
                                    : resolve(address_, /*numeric_only=*/true);
    if (endpoints_.empty()) {
      lookup_.emplace(loop_, address_,
                      [this](std::vector<Endpoint> found, const std::string& error) {
                        if (!error.empty()) last_error_ = "cannot resolve the host: " + error;
                        endpoints_ = std::move(found);
                        try_next_endpoint();
                      });
      return;
    }
  } catch (const std::exception& error) {
    last_error_ = error.what();
  }
  try_next_endpoint();
}

void Dialler::try_next_endpoint() {
  end_attempt();
  while (!endpoints_.empty()) {
    const Endpoint endpoint = endpoints_.front();
    endpoints_.erase(endpoints_.begin());
    try {
      socket_ = start_connect(endpoint);
      connecting_.emplace(loop_, socket_.get(), UV_WRITABLE, [this] { on_connect_finished(); });
      timer_.emplace(loop_, kConnectWithin, [this] {
        last_error_ = "connect: no answer within 10 s";
        try_next_endpoint();
      });
      return;
    } catch (const std::exception& error) {
      last_error_ = error.what();
    }
  }
  retry_later();
}

void Dialler::on_connect_finished() {
  connecting_.reset();
  timer_.reset();
  try {
    finish_connect(socket_);
    greeter_.emplace(
        loop_, admission_, std::move(socket_), Handshake::Role::kDialler,
        [this](const Hello& peer, const std::string& error) { on_greeted(peer, error); });
  } catch (const std::exception& error) {
    last_error_ = error.what();
    try_next_endpoint();
  }
}

void Dialler::on_greeted(const Hello& peer, const std::string& error) {
  // A refusal is as good as success when the two are linked by another connection.
  if (admission_.is_linked(peer)) {
    end_attempt();
    linked_ = peer;
    backoff_ = kFirstBackoff;
    return;
  }
  last_error_ = error.empty() ? "the link was lost" : error;
  try_next_endpoint();
}

void Dialler::check_link() {
  if (!linked_ || admission_.is_linked(*linked_)) return;
  last_error_ = fmt::format("the link to '{}' was lost", linked_->name);
  linked_.reset();
  retry_later();
}

void Dialler::end_attempt() {
  lookup_.reset();
  connecting_.reset();
  socket_ = {};
  greeter_.reset();
  timer_.reset();
}

void Dialler::retry_later() {
  timer_.emplace(loop_, backoff_, [this] { dial(); });
  backoff_ = std::min(backoff_ * 3 / 2, kLongestBackoff);
}

std::string Dialler::status() const {
  return linked_ ? fmt::format("{} is '{}'", address_.to_string(), linked_->name)
                 : fmt::format("{}: {}", address_.to_string(), last_error_);
}

}  // namespace oxcart::rpc
