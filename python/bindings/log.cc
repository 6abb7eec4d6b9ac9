#include "log.h"

#include <fmt/format.h>
#include <pybind11/native_enum.h>

#include <condition_variable>
#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "bindings.h"
#include "gil.h"

namespace oxcart::python {
namespace {

// Carries messages from threads that must not wait for the GIL to one that logs them.
class LogQueue {
 public:
  void add(rpc::LogLevel level, std::string_view message) {
    const std::scoped_lock lock(mutex_);
    if (entries_.size() < kMostEntries) {
      entries_.emplace_back(level, message);
    } else {
      ++dropped_;
    }
    added_.notify_one();
  }

  void wait() {
    std::unique_lock lock(mutex_);
    added_.wait(lock, [this] { return !entries_.empty(); });
  }

  // Each level, and its text as bytes, since that may quote any.
  py::list take() {
    std::unique_lock lock(mutex_);
    auto entries = std::exchange(entries_, {});
    if (const std::size_t dropped = std::exchange(dropped_, 0); dropped > 0) {
      entries.emplace_back(rpc::LogLevel::kWarning,
                           fmt::format("{} more messages came too fast to be logged", dropped));
    }
    lock.unlock();
    py::list list;
    for (const auto& [level, text] : entries) {
      list.append(py::make_tuple(level, py::bytes(text)));
    }
    return list;
  }

 private:
  static constexpr std::size_t kMostEntries = 1 << 16;

  std::mutex mutex_;
  std::condition_variable added_;
  std::vector<std::pair<rpc::LogLevel, std::string>> entries_;
  std::size_t dropped_ = 0;
};

}  // namespace

rpc::LogSink make_log_sink(py::handle queue) {
  return [&entries = queue.cast<LogQueue&>()](rpc::LogLevel level, std::string_view message) {
    entries.add(level, message);
  };
}

void bind_log(py::module_& module) {
  py::native_enum<rpc::LogLevel>(module, "LogLevel", "enum.Enum")
      .value("INFO", rpc::LogLevel::kInfo)
      .value("WARNING", rpc::LogLevel::kWarning)
      .value("ERROR", rpc::LogLevel::kError)
      .finalize();
  // It is never destroyed: a thread waits on it until exit, and a fork may catch it locked.
  py::class_<LogQueue, std::unique_ptr<LogQueue, py::nodelete>>(module, "LogQueue")
      .def(py::init())
      .def("wait", &LogQueue::wait, py::call_guard<NoGil>())
      .def("take", &LogQueue::take);
}

}  // namespace oxcart::python
