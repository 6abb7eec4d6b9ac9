#include "accumulator/state_sync.h"

#include <algorithm>
#include <functional>
#include <string_view>
#include <utility>

#include "codec/encoder.h"

namespace oxcart {
namespace {

using MemberState = StateSync::MemberState;

// Members of all releases compare digests, so this formula must stay as it is.
std::uint64_t mix(std::uint64_t seed, std::uint64_t value) {
  return seed ^ (value + 0x9e3779b9 + (seed << 6) + (seed >> 2));
}

// Never 0. It only has to tell honest members' states apart.
std::uint64_t digest(const Tree& tree) {
  Encoder encoder(kAnyLeaves);
  const rpc::Payload payload = encoder.encode(tree);
  const std::hash<std::string_view> hash;
  std::uint64_t total = mix(hash(payload.schema), hash(payload.body));
  for (const std::string_view block : payload.blocks) total = mix(total, hash(block));
  return total | 1;
}

// A skipped step changes the scale and nothing else, so the scale shows who has missed one.
Tree weights_of(Parameters parameters, double loss_scale) {
  const bool is_scaled = loss_scale != 1;
  TreeBuilder tree;
  tree.open(NodeKind::kList, parameters.size() + (is_scaled ? 1 : 0));
  for (const detail::Parameter& parameter : parameters) tree.leaf(parameter.value);
  if (is_scaled) tree.leaf(Value(loss_scale));
  return std::move(tree).finish();
}

std::string& bytes_in(Tree& tree) {
  return std::get<Bytes>(std::get<Value>(tree.leaves.at(0))).bytes;
}

TreeFuture gather(EpochHandle& epoch, const std::string& key, const MemberState& own,
                  Tree outline) {
  std::string bytes;
  put(bytes, own);
  const auto join = [](Tree all, Tree next) {
    bytes_in(all) += bytes_in(next);
    return all;
  };
  const auto reduction = Reduction::of(key, {{}, {Bytes{bytes}}}, join, std::move(outline));
  reduction->deadline = rpc::after(rpc::Clock::now(), epoch.peer_context().options.timeout);
  return epoch.reduce(reduction);
}

}  // namespace

MemberState StateSync::member_state(detail::ArrayLearner& learner, Parameters parameters,
                                    std::int64_t version, std::int64_t samples, double loss_scale,
                                    StateOrigin origin) {
  return {version, samples, digest(weights_of(parameters, loss_scale)),
          origin == StateOrigin::kOutside ? digest(learner.state()) : 0};
}

StateSync::StateSync(std::shared_ptr<EpochHandle> epoch, std::string key,
                     detail::ArrayLearner& learner, const MemberState& own)
    : epoch_(std::move(epoch)),
      key_(std::move(key)),
      learner_(learner),
      member_states_(gather(*epoch_, key_, own, learner.outline())) {}

std::optional<StateSync::Result> StateSync::advance(rpc::TimePoint until,
                                                    rpc::Interrupt interrupt) {
  if (!result_) {
    if (!member_states_.wait(until, interrupt)) return std::nullopt;
    Tree all = member_states_.result();
    ByteReader in(bytes_in(all));
    std::vector<MemberState> members(epoch_->size());
    for (MemberState& member : members) member = in.take<MemberState>();
    compare(members);
  }
  if (state_) {
    if (!state_->wait(until, interrupt)) return std::nullopt;
    result_->state = state_->result();
  }
  return result_;
}

void StateSync::compare(const std::vector<MemberState>& members) {
  const auto source = std::ranges::max_element(members, {}, &MemberState::version);
  Result result{source->version, {}};
  std::vector<std::size_t> behind;
  for (std::size_t rank = 0; rank < members.size(); ++rank) {
    const MemberState& each = members[rank];
    const bool has_weights =
        each.version == source->version && each.parameter_digest == source->parameter_digest;
    if (has_weights) result.samples.emplace(rank, each.samples);
    if (!has_weights || each.state_digest != source->state_digest) {
      behind.push_back(rank);
    }
  }
  const std::string label = "state/" + key_;
  if (std::ranges::binary_search(behind, epoch_->rank())) {
    state_ = epoch_->receive(label);
  } else if (&*source == &members[epoch_->rank()] && !behind.empty()) {
    epoch_->send_outcome(behind, label, learner_.state());  // Too large is the joiner's error.
  }
  result_ = std::move(result);
}

}  // namespace oxcart
