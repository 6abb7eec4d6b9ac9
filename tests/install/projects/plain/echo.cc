#include <oxcart/rpc/node.h>

#include <iostream>

namespace rpc = oxcart::rpc;

struct Echo : rpc::Service {
  void on_request(std::string_view, std::unique_ptr<rpc::Request> request) override {
    request->reply({.schema = {}, .body = request->message().body, .blocks = {}});
  }
  void on_abandoned(std::size_t) override {}
  void on_resumed() override {}
};

int main() {
  rpc::Node server({.name = "server"}, std::make_shared<Echo>());
  rpc::Node client({}, std::make_shared<Echo>());
  client.connect(server.listen("127.0.0.1:0"));
  const rpc::Payload hello{.schema = {}, .body = "hello", .blocks = {}};
  std::cout << client.call("server", "echo", hello, std::chrono::minutes(2)).body << '\n';
}
