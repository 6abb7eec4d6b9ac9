#pragma once

#include <optional>
#include <string>
#include <vector>

#include "net/address.h"
#include "net/admission.h"
#include "net/greeter.h"
#include "net/loop.h"

namespace oxcart::rpc {

/// Keeps a link to one address, on the I/O thread.
class Dialler {
 public:
  Dialler(Loop& loop, Admission& admission, Address address);
  Dialler(const Dialler&) = delete;
  Dialler& operator=(const Dialler&) = delete;

  /// Starts dialling again if the link that it was resting on is gone.
  void check_link();
  /// The address, and where it leads or why it does not.
  std::string status() const;

 private:
  void dial();
  void try_next_endpoint();
  void on_connect_finished();
  void on_greeted(const Hello& peer, const std::string& error);
  void end_attempt();
  void retry_later();

  Loop& loop_;
  Admission& admission_;
  const Address address_;
  Duration backoff_;
  std::optional<Hello> linked_;
  std::string last_error_ = "no answer yet";

  // One attempt, in the order of its stages.
  std::optional<Lookup> lookup_;
  std::vector<Endpoint> endpoints_;
  Fd socket_;
  std::optional<Watch> connecting_;
  std::optional<Greeter> greeter_;
  std::optional<Timer> timer_;
};

}  // namespace oxcart::rpc
