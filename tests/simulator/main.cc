// Runs production logic over a fake clock and network. Each seed drives three scenarios: calls
// between nodes, a group's membership, and a group's commit protocol.

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdint>
#include <cstdio>
#include <exception>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "group/commit_scenario.h"
#include "group/membership_scenario.h"
#include "scenario.h"
#include "world.h"

namespace oxcart::rpc::simulator {
namespace {

constexpr int kMostFailures = 20;
constexpr std::uint64_t kReplayEvery = 100;

struct NamedScenario {
  std::string_view name;
  Totals (*run)(std::uint64_t seed, bool is_traced);
};

constexpr std::array kScenarios{NamedScenario{"calls", run_call_scenario},
                                NamedScenario{"membership", run_membership_scenario},
                                NamedScenario{"commit", run_commit_scenario}};

std::optional<std::uint64_t> parse_number(std::string_view text) {
  std::uint64_t number = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  return error == std::errc() && end == text.end() ? std::optional(number) : std::nullopt;
}

bool run_seeds(std::string_view program, const NamedScenario& scenario, std::uint64_t first,
               std::uint64_t count, bool is_traced) {
  Totals sum;
  int failures = 0;
  std::uint64_t done = 0;
  for (; done < count && failures < kMostFailures; ++done) {
    const std::uint64_t seed = first + done;
    try {
      const Totals totals = scenario.run(seed, is_traced);
      require(seed % kReplayEvery != 0 || scenario.run(seed, false) == totals,
              "it does not replay");
      for (const auto& [what, number] : totals) sum[what] += number;
    } catch (const std::exception& error) {
      ++failures;
      fmt::print("seed {}: {}\n  replay: {} {} --trace {}\n", seed, error.what(), program,
                 scenario.name, seed);
      std::fflush(stdout);
    }
  }
  fmt::print("{}: {} of {} seeds failed", scenario.name, failures, done);
  for (const auto& [what, number] : sum) fmt::print("; {} {}", number, what);
  fmt::print("\n");
  return failures == 0;
}

int run(std::string_view program, std::span<const std::string_view> words) {
  std::span<const NamedScenario> scenarios = kScenarios;
  const auto* named =
      std::ranges::find(kScenarios, words.empty() ? "" : words[0], &NamedScenario::name);
  if (named != kScenarios.end()) {
    scenarios = {named, 1};
    words = words.subspan(1);
  }
  const bool is_traced = words.size() == 2 && words[0] == "--trace";
  const auto count = parse_number(is_traced ? "1" : words.empty() ? "" : words[0]);
  const auto first = parse_number(words.size() == 2 ? words[1] : "1");
  if (!count || !first || words.size() > 2) {
    fmt::print(stderr,
               "usage: {0} [SCENARIO] SEEDS [FIRST_SEED]\n       {0} [SCENARIO] --trace SEED\n"
               "The scenarios are calls, membership and commit. All run by default.\n",
               program);
    return 2;
  }
  bool has_passed = true;
  for (const NamedScenario& scenario : scenarios) {
    has_passed = run_seeds(program, scenario, *first, *count, is_traced) && has_passed;
  }
  return has_passed ? 0 : 1;
}

}  // namespace
}  // namespace oxcart::rpc::simulator

int main(int argc, char** argv) {
  const std::vector<std::string_view> words(argv + 1, argv + argc);
  return oxcart::rpc::simulator::run(argv[0], words);
}
