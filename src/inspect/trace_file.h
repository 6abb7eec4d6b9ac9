#pragma once

#include <cstddef>
#include <map>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

#include "oxcart/rpc/clock.h"

namespace oxcart {

/// Slices of time and arrows between them, in Chrome's JSON trace format.
///
/// There, slices of one thread must nest, and calls overlap freely. So each kind of work gets as
/// many made-up threads, its lanes, as it has groups of slices going on at once.
class TraceFile {
 public:
  using SliceId = std::size_t;

  /// An arrow cannot start or end on a slice of no length.
  static constexpr Duration kShortest{1};

  /// The slices that follow belong to this process, and their times are by its clock.
  void add_process(std::string name, Duration clock_ahead);
  /// The slices that follow share a lane. They must nest, and be added in the order of their
  /// starts.
  void begin_group(std::string_view work, std::string_view function);
  /// `name` must be a plain word that outlives the file. `arguments` are members of a JSON object.
  SliceId add_slice(std::string_view name, TimePoint start, TimePoint end, std::string arguments);
  void add_arrow(SliceId from, SliceId to) { arrows_.emplace_back(from, to); }

  std::string json() &&;

 private:
  struct Group {
    TimePoint start = TimePoint::max();
    TimePoint end = TimePoint::min();
    std::size_t process = 0;
    std::size_t thread = 0;
  };
  struct Slice {
    std::string_view name;
    TimePoint start;
    TimePoint end;
    std::string arguments;
    std::size_t group;
  };
  using Track = std::tuple<std::size_t, std::string, std::string>;  // Process, function, work.

  /// Gives the groups their threads, from `first_thread` on. Returns how many they need.
  std::size_t lay_out(std::vector<std::size_t>& groups, std::size_t first_thread);
  void write_names(std::string& out);
  std::string place_of(const Slice& slice, TimePoint time) const;

  std::vector<std::string> processes_;
  Duration clock_ahead_{};
  TimePoint origin_ = TimePoint::max();
  std::map<Track, std::vector<std::size_t>> tracks_;
  std::vector<Group> groups_;
  std::vector<Slice> slices_;
  std::vector<std::pair<SliceId, SliceId>> arrows_;
};

}  // namespace oxcart
