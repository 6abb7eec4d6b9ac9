#include "inspect/trace_file.h"

#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <iterator>
#include <set>

#include "inspect/text.h"

namespace oxcart {
namespace {

std::string microseconds(Duration duration) {
  const auto count = std::chrono::nanoseconds(duration).count();
  return fmt::format("{}.{:03}", count / 1000, count % 1000);
}

template <typename... Args>
void write_event(std::string& out, fmt::format_string<Args...> members, Args&&... args) {
  out += out.ends_with('[') ? "\n{" : ",\n{";
  fmt::format_to(std::back_inserter(out), members, std::forward<Args>(args)...);
  out += '}';
}

}  // namespace

void TraceFile::add_process(std::string name, Duration clock_ahead) {
  processes_.push_back(std::move(name));
  clock_ahead_ = clock_ahead;
}

void TraceFile::begin_group(std::string_view work, std::string_view function) {
  tracks_[Track(processes_.size(), function, work)].push_back(groups_.size());
  groups_.push_back({.process = processes_.size()});
}

TraceFile::SliceId TraceFile::add_slice(std::string_view name, TimePoint start, TimePoint end,
                                        std::string arguments) {
  start -= clock_ahead_;
  end = std::max(end - clock_ahead_, start + kShortest);
  Group& group = groups_.back();
  group.start = std::min(group.start, start);
  group.end = std::max(group.end, end);
  origin_ = std::min(origin_, start);
  slices_.push_back({name, start, end, std::move(arguments), groups_.size() - 1});
  return slices_.size() - 1;
}

std::size_t TraceFile::lay_out(std::vector<std::size_t>& groups, std::size_t first_thread) {
  std::ranges::stable_sort(groups, {}, [this](std::size_t group) { return groups_[group].start; });
  std::multimap<TimePoint, std::size_t> busy_until;
  std::set<std::size_t> free;
  for (const std::size_t index : groups) {
    Group& group = groups_[index];
    while (!busy_until.empty() && busy_until.begin()->first < group.start) {
      free.insert(busy_until.extract(busy_until.begin()).mapped());
    }
    group.thread =
        free.empty() ? first_thread + busy_until.size() : free.extract(free.begin()).value();
    busy_until.emplace(group.end, group.thread);
  }
  return busy_until.size() + free.size();
}

void TraceFile::write_names(std::string& out) {
  for (std::size_t i = 0; i < processes_.size(); ++i) {
    write_event(out, R"("ph":"M","name":"process_name","pid":{},"args":{{"name":{}}})", i + 1,
                as_json(processes_[i]));
  }
  std::size_t thread = processes_.size() + 1;  // One with its process's number is taken as main.
  for (auto& [track, groups] : tracks_) {
    const auto& [process, function, work] = track;
    for (std::size_t lanes = lay_out(groups, thread); lanes > 0; --lanes) {
      write_event(out, R"("ph":"M","name":"thread_name","pid":{},"tid":{},"args":{{"name":{}}})",
                  process, thread++, as_json(fmt::format("{}: {}", function, work)));
    }
  }
}

std::string TraceFile::place_of(const Slice& slice, TimePoint time) const {
  const Group& group = groups_[slice.group];
  return fmt::format(R"("cat":"oxcart","pid":{},"tid":{},"ts":{})", group.process, group.thread,
                     microseconds(time - origin_));
}

std::string TraceFile::json() && {
  std::string out = R"({"displayTimeUnit":"ns","traceEvents":[)";
  write_names(out);
  for (const Slice& slice : slices_) {
    write_event(out, R"("ph":"X","name":"{}",{},"dur":{},"args":{{{}}})", slice.name,
                place_of(slice, slice.start), microseconds(slice.end - slice.start),
                slice.arguments);
  }
  for (std::size_t i = 0; i < arrows_.size(); ++i) {
    const Slice& from = slices_[arrows_[i].first];
    const Slice& to = slices_[arrows_[i].second];
    // It cannot point back in time, as it would after a timeout, or between clocks that disagree.
    const TimePoint arrival = std::max(from.start, to.start);
    if (arrival >= to.end) continue;
    write_event(out, R"("ph":"s","name":"call","id":{},{})", i + 1, place_of(from, from.start));
    write_event(out, R"("ph":"f","bp":"e","name":"call","id":{},{})", i + 1, place_of(to, arrival));
  }
  return out + "\n]}\n";
}

}  // namespace oxcart
