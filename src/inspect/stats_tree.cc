#include <map>
#include <string>
#include <utility>
#include <vector>

#include "inspect/text.h"
#include "oxcart/inspection.h"

namespace oxcart {
namespace {

double ratio(double total, std::uint64_t count) {
  return count == 0 ? 0.0 : total / static_cast<double>(count);
}

class StatsWriter {
 public:
  Tree finish() && { return std::move(tree_).finish(); }

  void write(std::string_view peer, const PeerStats& stats) {
    dict("name", as_text(peer), "uptime_seconds", stats.node.uptime,  //
         "bytes_sent", stats.node.traffic.bytes_sent,                 //
         "bytes_received", stats.node.traffic.bytes_received,         //
         "calls_refused", stats.node.calls_refused,                   //
         "callers_waiting", stats.node.calls_waiting,                 //
         "links", stats.node.links, "functions", stats.functions, "outgoing", stats.node.calls,
         "topics", stats.topics);
  }

  void write(const ReplayStats& replay) {
    dict("size", replay.size, "capacity", replay.capacity, "bytes", replay.bytes,  //
         "inserted", replay.inserted, "sampled", replay.sampled,                   //
         "updated", replay.updated, "ignored", replay.ignored);
  }

 private:
  using CloseReasons = decltype(FunctionStats::closed_by);
  using EndReasons = decltype(FunctionStats::sessions_ended);

  void write(const rpc::LinkStats& link) {
    dict("transport", link.transport, "authenticated", link.authenticated,                      //
         "bytes_sent", link.traffic.bytes_sent, "bytes_received", link.traffic.bytes_received,  //
         "calls_sent", link.calls_sent, "calls_received", link.calls_received,                  //
         "calls_in_flight", link.calls_in_flight, "resumes", link.resumes);
  }

  void write(const rpc::CallStats& calls) {
    dict("succeeded", calls.succeeded, "failed", calls.failed, "timed_out", calls.timed_out,  //
         "cancelled", calls.cancelled, "lost", calls.lost, "refused", calls.refused,          //
         "latency_seconds", calls.latency);
  }

  void write(const FunctionStats& function) {
    std::uint64_t batches = 0;
    double rows = 0;
    for (const auto& [size, count] : function.batch_sizes) {
      batches += count;
      rows += static_cast<double>(size) * static_cast<double>(count);
    }
    const auto [real, all] = function.positions;
    dict("calls", function.calls, "errors", function.errors, "refused", function.refused,  //
         "expired", function.expired, "cancelled", function.cancelled,                     //
         "queued", function.queued,                                                        //
         "running", function.running, "running_seconds", function.running_for,             //
         "batches", batches, "batch_sizes", function.batch_sizes,                          //
         "mean_batch_size", ratio(rows, batches), "closed_by", function.closed_by,         //
         "padding_share", ratio(static_cast<double>(all - real), all),                     //
         "queue_seconds", function.queue_time, "run_seconds", function.run_time,           //
         "sessions", function.sessions, "sessions_ended", function.sessions_ended,         //
         "streams", function.streams, "items", function.items, "replay", function.replay);
  }

  void write(const TopicStats& topic) {
    dict("published", topic.published, "received", topic.received, "mapped", topic.mapped,  //
         "bytes_fetched", topic.bytes_fetched, "bytes_served", topic.bytes_served,          //
         "relay_failures", topic.relay_failures, "hosts", topic.hosts);
  }

  void write(const std::optional<ReplayStats>& replay) { replay ? write(*replay) : dict(); }

  void write(const Timing& timing) {
    dict("count", timing.count, "mean", ratio(rpc::in_seconds(timing.total), timing.count), "p50",
         timing.percentile(50), "p90", timing.percentile(90), "p99", timing.percentile(99), "max",
         timing.longest, "histogram", timing.histogram());
  }

  void write(const std::vector<std::pair<Duration, std::uint64_t>>& histogram) {
    tree_.open(NodeKind::kList, histogram.size());
    for (const auto& [bound, count] : histogram) {
      tree_.open(NodeKind::kList, 2);
      write(bound);
      write(count);
    }
  }

  void write(const CloseReasons& counts) { write_named(kCloseReasons, counts); }
  void write(const EndReasons& counts) { write_named(kEndReasons, counts); }

  void write_named(const auto& names, const auto& counts) {
    tree_.open(NodeKind::kDict, counts.size());
    for (std::size_t i = 0; i < counts.size(); ++i) entries(names.at(i), counts.at(i));
  }

  void write(const std::map<std::int64_t, std::uint64_t>& counts) {
    tree_.open(NodeKind::kDict, counts.size());
    for (const auto& [size, count] : counts) {
      tree_.key(int_literal(size));
      write(count);
    }
  }

  template <typename Stats>
  void write(const std::map<std::string, Stats>& by_name) {
    tree_.open(NodeKind::kDict, by_name.size());
    for (const auto& [name, stats] : by_name) entries(as_text(name), stats);
  }

  void write(bool flag) { tree_.leaf(Value(flag)); }
  void write(std::uint64_t count) { tree_.leaf(Value(static_cast<std::int64_t>(count))); }
  void write(std::int64_t count) { tree_.leaf(Value(count)); }
  void write(double number) { tree_.leaf(Value(number)); }
  void write(Duration duration) { write(rpc::in_seconds(duration)); }
  void write(const std::string& text) { tree_.leaf(Value(text)); }

  /// Takes keys and values in turn.
  template <typename... Entries>
  void dict(const Entries&... all) {
    tree_.open(NodeKind::kDict, sizeof...(all) / 2);
    if constexpr (sizeof...(all) > 0) entries(all...);
  }

  template <typename First, typename... Rest>
  void entries(std::string_view key, const First& value, const Rest&... rest) {
    tree_.key(string_literal(key));
    write(value);
    if constexpr (sizeof...(rest) > 0) entries(rest...);
  }

  TreeBuilder tree_;
};

}  // namespace

Tree stats_tree(std::string_view peer, const PeerStats& stats) {
  StatsWriter writer;
  writer.write(peer, stats);
  return std::move(writer).finish();
}

Tree stats_tree(const ReplayStats& stats) {
  StatsWriter writer;
  writer.write(stats);
  return std::move(writer).finish();
}

}  // namespace oxcart
