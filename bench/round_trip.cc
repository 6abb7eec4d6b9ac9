// Times round trips between two C++ processes, when `python -m bench` asks. Each line of input is
// "call" or "spin" and the seconds to spend. The answer is the median round trip, in seconds.

#include <oxcart/peer.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <csignal>
#include <iostream>
#include <new>
#include <string>
#include <vector>

namespace {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

// The machine's limit: a counter each way, on a cache line of its own, and nothing else.
struct Table {
  static constexpr std::int64_t kOver = -1;
  alignas(128) std::atomic<std::int64_t> ping{0};
  alignas(128) std::atomic<std::int64_t> pong{0};
};

template <typename Work>
double typical_seconds(const Work& work, Seconds budget) {
  work();
  std::vector<Seconds> samples;
  const auto end = Clock::now() + budget;
  for (auto start = Clock::now(); samples.empty() || start < end; start = Clock::now()) {
    work();
    samples.emplace_back(Clock::now() - start);
  }
  const auto middle = samples.begin() + std::ssize(samples) / 2;
  std::ranges::nth_element(samples, middle);
  return middle->count();
}

[[noreturn]] void serve(const std::string& address, Table& table) {
  oxcart::Peer peer({.name = "server"});
  peer.define("nothing", [] {});
  peer.define("spin", [&table] {
    for (std::int64_t last = 0; last != Table::kOver; table.pong = last) {
      for (const std::int64_t seen = last; last == seen;) last = table.ping;
    }
  });
  peer.connect(address);
  for (;;) pause();
}

double spin(oxcart::Peer& peer, Table& table, Seconds budget) {
  table.ping = table.pong = 0;
  const oxcart::Future<void> server = peer.submit<void>("server", "spin");
  std::int64_t count = 0;
  const double seconds = typical_seconds(
      [&] {
        table.ping = ++count;
        while (table.pong != count) {
        }
      },
      budget);
  table.ping = Table::kOver;
  server.result();
  return seconds;
}

}  // namespace

int main() {
  void* shared =
      mmap(nullptr, sizeof(Table), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (shared == MAP_FAILED) throw std::bad_alloc();
  Table& table = *new (shared) Table;

  oxcart::Peer peer;
  const std::string address = peer.listen();
  if (fork() == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    serve(address, table);
  }
  const auto call = [&peer] { peer.call<void>("server", "nothing"); };
  call();

  std::string what;
  for (double budget = 0; std::cin >> what >> budget;) {
    const double seconds = what == "spin" ? spin(peer, table, Seconds(budget))
                                          : typical_seconds(call, Seconds(budget));
    std::cout << seconds << '\n' << std::flush;
  }
}
