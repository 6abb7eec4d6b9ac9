// Runs the production session, budget, handshake, discovery, batch policy and group membership over
// a fake clock and network.

#include <fmt/core.h>

#include <charconv>
#include <cstdio>
#include <exception>
#include <optional>
#include <string_view>
#include <vector>

#include "membership.h"
#include "scenario.h"
#include "world.h"

namespace oxcart::rpc::simulator {
namespace {

constexpr int kMostFailures = 20;
constexpr std::uint64_t kReplayEvery = 100;

std::optional<std::uint64_t> parse_number(std::string_view text) {
  std::uint64_t number = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  return error == std::errc() && end == text.end() ? std::optional(number) : std::nullopt;
}

bool run_seeds(std::string_view program, std::uint64_t first, std::uint64_t count, bool is_traced) {
  SharedCounter total;
  std::uint64_t views = 0;
  int failures = 0;
  std::uint64_t done = 0;
  for (; done < count && failures < kMostFailures; ++done) {
    const std::uint64_t seed = first + done;
    try {
      const SharedCounter tally = run_scenario(seed, is_traced);
      require(seed % kReplayEvery != 0 || run_scenario(seed, false) == tally, "it does not replay");
      views += run_membership(seed, is_traced);
      total.calls += tally.calls;
      total.results += tally.results;
      total.faults += tally.faults;
      total.resumes += tally.resumes;
    } catch (const std::exception& error) {
      ++failures;
      fmt::print("seed {}: {}\n  replay: {} --trace {}\n", seed, error.what(), program, seed);
      std::fflush(stdout);
    }
  }
  fmt::print(
      "{} of {} seeds failed. The rest had {} calls, {} results, {} faults, {} resumes and "
      "{} views of a group\n",
      failures, done, total.calls, total.results, total.faults, total.resumes, views);
  return failures == 0;
}

int run(const std::vector<std::string_view>& words) {
  const std::string_view program = words.front();
  if (words.size() == 3 && words[1] == "--trace") {
    if (const auto seed = parse_number(words[2])) return run_seeds(program, *seed, 1, true) ? 0 : 1;
  } else if (words.size() == 2 || words.size() == 3) {
    const auto count = parse_number(words[1]);
    const auto first = parse_number(words.size() == 3 ? words[2] : "1");
    if (count && first) return run_seeds(program, *first, *count, false) ? 0 : 1;
  }
  fmt::print(stderr, "usage: {0} SEEDS [FIRST_SEED]\n       {0} --trace SEED\n", program);
  return 2;
}

}  // namespace
}  // namespace oxcart::rpc::simulator

int main(int argc, char** argv) { return oxcart::rpc::simulator::run({argv, argv + argc}); }
