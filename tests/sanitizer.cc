// Copies of a `std::runtime_error` share their text through a reference count inside libstdc++.
// The thread sanitizer cannot see that count, so it takes the last copy's `delete` for a race.
// NOLINTNEXTLINE(bugprone-reserved-identifier,readability-identifier-naming)
extern "C" [[gnu::visibility("default")]] const char* __tsan_default_suppressions() {
  return "race:std::runtime_error::~runtime_error\n";
}
