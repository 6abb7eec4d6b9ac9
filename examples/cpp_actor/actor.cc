// A cart-pole simulator that asks a Python policy for each action. It needs no libtorch.

#include <oxcart/oxcart.h>

#include <cmath>
#include <exception>
#include <iostream>
#include <random>
#include <string>
#include <vector>

namespace {

constexpr int kMostSteps = 200;

// A pole that is hinged to a cart on a rail, in metres, kilograms, seconds and radians.
class CartPole {
 public:
  explicit CartPole(std::mt19937& random) {
    std::uniform_real_distribution<float> near_zero(-0.05F, 0.05F);
    for (float* value : {&position_, &speed_, &angle_, &spin_}) *value = near_zero(random);
  }

  oxcart::Array observe() const { return oxcart::Array::of({position_, speed_, angle_, spin_}); }
  bool has_failed() const { return std::abs(position_) > kRailEnd || std::abs(angle_) > kMostTilt; }

  void push(bool to_the_right) {
    const float sine = std::sin(angle_);
    const float cosine = std::cos(angle_);
    const float force = to_the_right ? kForce : -kForce;
    const float pull = (force + kPoleMass * kHalfLength * spin_ * spin_ * sine) / kTotalMass;
    const float inertia = kHalfLength * (4.0F / 3 - kPoleMass / kTotalMass * cosine * cosine);
    const float turning = (kGravity * sine - pull * cosine) / inertia;
    position_ += kTick * speed_;
    angle_ += kTick * spin_;
    speed_ += kTick * (pull - kPoleMass / kTotalMass * kHalfLength * turning * cosine);
    spin_ += kTick * turning;
  }

 private:
  static constexpr float kGravity = 9.8F;
  static constexpr float kPoleMass = 0.1F;
  static constexpr float kTotalMass = 1.1F;
  static constexpr float kHalfLength = 0.5F;
  static constexpr float kForce = 10;
  static constexpr float kTick = 0.02F;
  static constexpr float kRailEnd = 2.4F;
  static constexpr float kMostTilt = 0.21F;

  float position_ = 0;
  float speed_ = 0;
  float angle_ = 0;
  float spin_ = 0;
};

// It arrives in Python as a dict.
struct Episode {
  int steps = 0;
  oxcart::Array angles;  // One for each step.
  OXCART_FIELDS(steps, angles)
};

Episode play(const oxcart::Remote& policy, std::mt19937& random) {
  CartPole world(random);
  std::vector<float> angles;
  while (angles.size() < kMostSteps && !world.has_failed()) {
    const oxcart::Array observation = world.observe();
    angles.push_back(observation.elements<float>()[2]);
    // The policy gets a batch of the observations of many actors, and this one gets its own row.
    world.push(policy.call<bool>("act", observation));
  }
  return {static_cast<int>(angles.size()), oxcart::Array::of(angles)};
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 4) {
    std::cerr << "usage: actor ADDRESS SEED EPISODES\n";
    return 2;
  }
  try {
    std::mt19937 random(std::stoul(argv[2]));
    oxcart::Peer peer;
    peer.connect(argv[1]);
    const oxcart::Remote policy = peer.remote("policy");
    for (int left = std::stoi(argv[3]); left > 0; --left) {
      policy.call<void>("report", play(policy, random));
    }
  } catch (const std::exception& error) {
    std::cerr << "actor: " << error.what() << '\n';
    return 1;
  }
}
