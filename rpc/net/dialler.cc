#include "net/dialler.h"

#include <fmt/format.h>

#include <algorithm>
#include <system_error>
#include <utility>

#include "net/socket.h"

namespace oxcart::rpc {

using Outcome = HandshakeDriver::Outcome;

namespace {

DialStatus::Step step_that_failed(const Outcome& outcome) {
  if (outcome.kind == Outcome::Kind::kAuthFailed) return DialStatus::Step::kAuthenticate;
  const bool has_greeted = outcome.kind == Outcome::Kind::kRefused || !outcome.peer.name.empty();
  return has_greeted ? DialStatus::Step::kAdmit : DialStatus::Step::kGreet;
}

}  // namespace

Dialler::Dialler(Loop& loop, Admission& admission, Address address, Expectation expected)
    : loop_(loop),
      admission_(admission),
      address_(std::move(address)),
      expected_(std::move(expected)) {
  dial();
}

void Dialler::dial() {
  if (const std::optional<std::string> lack = admission_.lack_of_room(); lack && !has_stream()) {
    note_refusal(*lack, Duration::zero());
    progress_.fail(DialStatus::Step::kConnect, *lack);
    progress_.conclude();
    retry_later();
    return;
  }
  const auto start = [this](std::vector<Endpoint> found) {
    endpoints_ = std::move(found);
    peer_is_absent_ = !endpoints_.empty();
    if (endpoints_.empty()) progress_.fail(last_error_);
    try_next_endpoint();
  };
  std::vector<Endpoint> found;
  try {
    found = address_.is_unix() ? std::vector{Endpoint::of_path(address_.path)}
                               : resolve(address_, /*numeric_only=*/true);
    if (found.empty()) {
      lookup_.emplace(loop_, address_, [this, start](Lookup::Result result) {
        if (!result.error.empty()) last_error_ = result.error;
        start(std::move(result.endpoints));
      });
      return;
    }
  } catch (const std::exception& error) {
    last_error_ = error.what();
  }
  start(std::move(found));
}

void Dialler::try_next_endpoint() {
  end_attempt();
  while (!endpoints_.empty()) {
    const Endpoint endpoint = endpoints_.front();
    endpoints_.erase(endpoints_.begin());
    progress_.connect_to(endpoint.family() == AF_UNIX ? address_.to_string()
                                                      : endpoint.to_address().to_string());
    try {
      socket_ = start_connect(endpoint);
      connecting_.emplace(loop_, socket_.get(), UV_WRITABLE, [this] { on_connect_finished(); });
      give_up_after(DialPace::kConnectWithin, "connect");
      return;
    } catch (const std::exception& error) {
      note_failure(error);
    }
  }
  progress_.conclude();
  tell_link(peer_is_absent_ ? FailureDetector::Redial::kRefused : FailureDetector::Redial::kTrying);
  retry_later();
}

void Dialler::give_up_after(Duration timeout, const char* action) {
  timer_.emplace(loop_, timeout, [this, action] {
    note_failure(std::system_error(ETIMEDOUT, std::generic_category(), action));
    try_next_endpoint();
  });
}

void Dialler::note_failure(const std::exception& error) {
  last_error_ = error.what();
  progress_.fail(last_error_);
  failed_auth_ = false;
  const auto* system = dynamic_cast<const std::system_error*>(&error);
  peer_is_absent_ &= system != nullptr && (system->code() == std::errc::connection_refused ||
                                           system->code() == std::errc::no_such_file_or_directory);
}

void Dialler::on_connect_finished() {
  connecting_.reset();
  timer_.reset();
  try {
    finish_connect(socket_);
    progress_.on_connected();
    connected_at_ = Clock::now();
    handshake_driver_.emplace(
        loop_, admission_, std::move(socket_), Handshake::Role::kDialler,
        [this](const Outcome& outcome) { on_handshake_ended(outcome); }, expected_);
    if (peer_ && has_stream()) {
      give_up_after(DialPace::resume_within(
                        std::min(peer_->limits.dead_after, admission_.own().limits.dead_after)),
                    "handshake");
    }
  } catch (const std::exception& error) {
    note_failure(error);
    try_next_endpoint();
  }
}

void Dialler::on_handshake_ended(const Outcome& outcome) {
  const Hello& peer = outcome.peer;
  failed_auth_ = outcome.kind == Outcome::Kind::kAuthFailed;
  // A refusal is as good as success when the two are linked by another connection.
  const bool is_expected = expected_.name.empty() || peer.name == expected_.name;
  if (outcome.kind == Outcome::Kind::kLinked || (is_expected && admission_.is_linked(peer))) {
    if (peer_ && peer_->instance != peer.instance) tell_link(FailureDetector::Redial::kRefused);
    end_attempt();
    peer_ = peer;
    progress_.on_linked(peer.name);
    linked_since_ = Clock::now();
    last_logged_.clear();
    admission_.node_state().sweep_soon();  // The link may have been cut already.
    return;
  }
  last_error_ = outcome.error;
  progress_.fail(step_that_failed(outcome), last_error_, peer.name);
  peer_is_absent_ &=
      failed_auth_ || (peer_ && !peer.name.empty() && peer.instance != peer_->instance);
  if (outcome.kind == Outcome::Kind::kFailed && !has_stream()) log_once(LogLevel::kWarning);
  if ((outcome.kind == Outcome::Kind::kRefused || failed_auth_) && !has_stream()) {
    note_refusal(outcome.error, Clock::now() - connected_at_);
  }
  if (failed_auth_) admission_.node_state().sweep_soon();
  try_next_endpoint();
}

void Dialler::note_refusal(const std::string& reason, Duration took) {
  last_error_ = reason;
  pace_.on_refused(took);
  log_once(LogLevel::kError);
}

void Dialler::log_once(LogLevel level) {
  if (std::exchange(last_logged_, last_error_) == last_error_) return;
  admission_.node_state().log(level, "cannot link to " + status());
}

void Dialler::check_link() {
  if (!linked_since_ || !peer_ || admission_.is_linked(*peer_)) return;
  last_error_ = fmt::format("the link to '{}' was lost", peer_->name);
  progress_.fail(DialStatus::Step::kConnect, last_error_);
  progress_.conclude();
  pace_.on_link_lost(has_stream(), Clock::now() - *linked_since_);
  linked_since_.reset();
  tell_link(FailureDetector::Redial::kTrying);
  retry_later();
}

void Dialler::tell_link(FailureDetector::Redial redial) const {
  if (const std::shared_ptr<Link> known = link(); known && peer_) {
    known->on_redial(peer_->instance, redial);
  }
}

void Dialler::end_attempt() {
  lookup_.reset();
  connecting_.reset();
  socket_ = {};
  handshake_driver_.reset();
  timer_.reset();
}

void Dialler::retry_later() {
  timer_.emplace(loop_, pace_.next_wait(has_stream()), [this] { dial(); });
}

std::string Dialler::status() const {
  return linked_since_ && peer_ ? fmt::format("{} is '{}'", address_.to_string(), peer_->name)
                                : fmt::format("{}: {}", address_.to_string(), last_error_);
}

}  // namespace oxcart::rpc
