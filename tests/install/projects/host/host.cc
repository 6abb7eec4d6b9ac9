// Runs a libuv loop while peers talk, and throws if they have left a mark on the process.

#include <dlfcn.h>
#include <fmt/format.h>
#include <oxcart/peer.h>
#include <sys/socket.h>
#include <uv.h>

#include <atomic>
#include <csignal>
#include <filesystem>
#include <thread>
#include <tuple>

namespace {

using namespace std::chrono_literals;
namespace fs = std::filesystem;

void require(bool condition, const char* fault) {
  if (!condition) throw std::runtime_error(fault);
}

auto signal_state() {
  sigset_t blocked;
  pthread_sigmask(SIG_BLOCK, nullptr, &blocked);
  std::vector<std::tuple<void (*)(int), int, int>> state;
  for (int number = 1; number < NSIG; ++number) {
    struct sigaction action{};
    sigaction(number, nullptr, &action);
    state.emplace_back(action.sa_handler, action.sa_flags, sigismember(&blocked, number));
  }
  return state;
}

auto count_threads() { return std::distance(fs::directory_iterator("/proc/self/task"), {}); }

// A thread is still listed for a moment after it is joined.
bool threads_fall_to(std::ptrdiff_t count) {
  for (int tries = 0; tries < 6000 && count_threads() > count; ++tries) {
    std::this_thread::sleep_for(10ms);
  }
  return count_threads() <= count;
}

// The next write to each of the peers' connections fails with EPIPE.
void kill_connections() {
  for (const auto& entry : fs::directory_iterator("/proc/self/fd")) {
    const int fd = std::stoi(entry.path().filename());
    if (fd > 2) shutdown(fd, SHUT_WR);
  }
}

struct Echo : oxcart::rpc::Service {
  void on_request(std::string_view, std::unique_ptr<oxcart::rpc::Request> request) override {
    request->reply({.schema = {}, .body = request->message().body, .blocks = {}});
  }
  void on_abandoned(std::size_t) override {}
  void on_resumed() override {}
};

void talk(bool shared_memory, const std::function<void()>& between_calls) {
  oxcart::Peer peer({.name = "peer", .shared_memory = shared_memory});
  peer.define("greet", [](const std::string& name) { return "hi, " + name; });
  require(peer.call<std::string>("peer", "greet", "host") == "hi, host", "wrong greeting");
  oxcart::rpc::Node server({.name = "server"}, std::make_shared<Echo>());
  oxcart::rpc::Node client({.shared_memory = shared_memory}, std::make_shared<Echo>());
  client.connect(server.listen("127.0.0.1:0"));
  client.connect(peer.listen());
  for (int answers = 0; answers < 4;) {
    try {
      require(client.call("server", "echo", {.body = "hi"}, 2min).body == "hi", "wrong answer");
    } catch (const oxcart::rpc::Error& error) {  // Not every link resumes.
      if (error.kind() != oxcart::rpc::ErrorKind::kPeerLost) throw;
      continue;
    }
    ++answers;
    between_calls();
    kill_connections();
  }
  peer.close();
}

// Runs `work` on another thread, and gives it a function that waits for the loop's next tick.
void beside_own_loop(const std::function<void(std::function<void()>)>& work) {
  struct Shared {
    std::atomic<int> ticks = 0;
    std::atomic<bool> done = false;
  } shared;
  uv_timer_t timer{};
  timer.data = &shared;
  uv_timer_init(uv_default_loop(), &timer);
  const auto tick = [](uv_timer_t* handle) {
    auto& state = *static_cast<Shared*>(handle->data);
    ++state.ticks;
    state.ticks.notify_all();
    if (state.done) uv_close(reinterpret_cast<uv_handle_t*>(handle), nullptr);
  };
  uv_timer_start(&timer, tick, 1, 1);
  const std::jthread worker([&] {
    work([&] { shared.ticks.wait(shared.ticks); });
    shared.done = true;
  });
  uv_run(uv_default_loop(), UV_RUN_DEFAULT);
  require(uv_loop_close(uv_default_loop()) == 0, "a handle was left on the host's loop");
}

// Not by uv_version, which libtorch lacks: that would always come from the right library.
std::string file_of_libuv() {
  Dl_info info{};
  dladdr(reinterpret_cast<void*>(&uv_run), &info);
  return fs::path(info.dli_fname).filename();
}

}  // namespace

void run_host() {
  std::signal(SIGPIPE, SIG_DFL);
  const auto threads = count_threads();
  const auto signals = signal_state();
  beside_own_loop([&](const auto& await_tick) {
    for (const bool shared_memory : {false, true}) {
      talk(shared_memory, [&] {
        await_tick();
        require(signal_state() == signals, "open peers changed a signal");
      });
    }
    require(signal_state() == signals, "closed peers changed a signal");
  });
  require(threads_fall_to(threads), "a thread was left behind");
  fmt::print("fmt {}, libuv from {}\n", FMT_VERSION, file_of_libuv());
}
