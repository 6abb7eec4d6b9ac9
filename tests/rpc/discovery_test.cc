#include "protocol/discovery.h"

#include <fmt/format.h>
#include <gmock/gmock.h>

#include "protocol/frame.h"
#include "support.h"

namespace oxcart::rpc {
namespace {

using enum Notice::Kind;
using testing::ElementsAre;
using testing::IsEmpty;
using testing::Pair;

Notice notice(Notice::Kind kind, std::string name, const std::vector<std::string>& at = {}) {
  Notice made{kind, std::move(name)};
  for (const std::string& address : at) made.addresses.push_back(Address::parse(address));
  return made;
}

std::vector<std::string> leads_of(const Discovery& discovery) {
  std::vector<std::string> leads;
  for (const auto& [name, address] : discovery.candidates()) {
    leads.push_back(fmt::format("{} {}", name, address.to_string()));
  }
  return leads;
}

std::string complaint(std::string_view body) {
  return thrown<ProtocolError>([&] { Notice::decode(body); });
}

TEST(Notices, SurviveTheWireWholeAndAreRefusedInPart) {
  const Notice sent = notice(kFound, "model-1", {"10.0.0.1:7", "[::1]:8", "unix:///tmp/a"});
  const std::string body = sent.encode();
  EXPECT_EQ(Notice::decode(body), sent);
  for (std::size_t size = 0; size < body.size(); ++size) {
    EXPECT_CONTAINS(complaint(body.substr(0, size)), "cut short");
  }
}

TEST(Notices, AreCheckedUnlessTheirKindIsNew) {
  EXPECT_CONTAINS(complaint(notice(kFound, "model-*").encode()), "reserved for globs");
  EXPECT_CONTAINS(complaint(notice(kSeek, "").encode()), "1 to 255 bytes");
  EXPECT_CONTAINS(complaint(hex("01 00 11")), "too many addresses");
  EXPECT_THROW(Notice::decode(hex("01 00 01 0100 3a")), ProtocolError);
  EXPECT_EQ(static_cast<int>(Notice::decode(hex("63 ff")).kind), 99);
}

class Hubs : public testing::Test {
 protected:
  Hubs() {
    hub.on_linked("client", "10.0.0.9");
    hub.on_linked("model-1", "10.0.0.1");
    hub.on_notice("model-1", notice(kListening, "", {"0.0.0.0:7", "127.0.0.1:8", "unix:///tmp/a"}));
  }

  Discovery hub{"hub"};
};

TEST_F(Hubs, AnswerASeekWithTheAddressesThatWorkElsewhere) {
  hub.on_notice("client", notice(kSeek, "model-1"));
  hub.on_notice("client", notice(kSeek, "unknown"));
  hub.on_notice("stranger", notice(kSeek, "model-1"));
  EXPECT_THAT(hub.take_notices(),
              ElementsAre(Pair("client", notice(kFound, "model-1", {"10.0.0.1:7"}))));
}

TEST_F(Hubs, FollowAGlobUntilItIsNoLongerSought) {
  hub.on_notice("client", notice(kSeek, "model-*"));
  hub.take_notices();
  hub.on_linked("model-2", "10.0.0.2");
  hub.on_notice("model-2", notice(kListening, "", {"10.0.0.2:7"}));
  hub.on_unlinked("model-1");
  EXPECT_THAT(hub.take_notices(),
              ElementsAre(Pair("client", notice(kFound, "model-2")),
                          Pair("client", notice(kFound, "model-2", {"10.0.0.2:7"})),
                          Pair("client", notice(kGone, "model-1"))));
  hub.on_notice("client", notice(kUnseek, "model-*"));
  hub.on_linked("model-3", "10.0.0.3");
  EXPECT_THAT(hub.take_notices(), IsEmpty());
}

TEST_F(Hubs, AskAPeerThatHasNoAddressToDialItsSeeker) {
  hub.on_notice("model-1", notice(kSeek, "client"));
  EXPECT_THAT(hub.take_notices(),
              ElementsAre(Pair("model-1", notice(kFound, "client")),
                          Pair("client", notice(kSought, "model-1", {"10.0.0.1:7"}))));
}

TEST_F(Hubs, AskAPeerThatListensOnlyWithinTheirHostToDialItsSeeker) {
  hub.on_linked("local", "");
  hub.on_notice("local", notice(kListening, "", {"127.0.0.1:9"}));
  hub.on_notice("model-1", notice(kSeek, "local"));
  EXPECT_THAT(hub.take_notices(),
              testing::Contains(Pair("local", notice(kSought, "model-1", {"10.0.0.1:7"}))));
}

TEST_F(Hubs, KeepOnlySoManySeeksOfOneNeighbour) {
  for (std::size_t i = 0; i < Discovery::kMaxSeeks; ++i) {
    hub.on_notice("client", notice(kSeek, std::to_string(i)));
  }
  hub.on_notice("client", notice(kSeek, "model-1"));
  EXPECT_THAT(hub.take_notices(), IsEmpty());
}

class Seekers : public testing::Test {
 protected:
  Seekers() {
    seeker.announce(Address::parse("0.0.0.0:5"));
    seeker.want({"model-*"});
    seeker.on_linked("hub", "");
  }

  Discovery seeker{"model-0"};
};

TEST_F(Seekers, TellANewNeighbourEverythingAndThenOnlyChanges) {
  EXPECT_THAT(seeker.take_notices(), ElementsAre(Pair("hub", notice(kListening, "", {"0.0.0.0:5"})),
                                                 Pair("hub", notice(kSeek, "model-*"))));
  seeker.want({"model-*"});
  seeker.want({"other"});
  EXPECT_THAT(seeker.take_notices(), ElementsAre(Pair("hub", notice(kUnseek, "model-*")),
                                                 Pair("hub", notice(kSeek, "other"))));
}

TEST_F(Seekers, FollowLeadsOnlyToPeersThatTheyWantOrThatWantThem) {
  seeker.on_notice("hub", notice(kFound, "model-0", {"10.0.0.5:7"}));
  seeker.on_notice("hub", notice(kFound, "model-1", {"0.0.0.0:7"}));
  seeker.on_notice("hub", notice(kFound, "unwanted", {"10.0.0.2:7"}));
  seeker.on_notice("hub", notice(kSought, "admirer", {"10.0.0.3:7"}));
  EXPECT_THAT(leads_of(seeker), ElementsAre("admirer 10.0.0.3:7", "model-1 127.0.0.1:7"));
  seeker.want({});
  EXPECT_THAT(leads_of(seeker), ElementsAre("admirer 10.0.0.3:7"));
}

TEST_F(Seekers, ForgetALeadWhenItsPeerOrItsTellerGoes) {
  seeker.on_notice("hub", notice(kFound, "model-1", {"10.0.0.1:7"}));
  seeker.on_notice("hub", notice(kFound, "model-2", {"10.0.0.2:7"}));
  seeker.on_notice("hub", notice(kGone, "model-1"));
  EXPECT_THAT(leads_of(seeker), ElementsAre("model-2 10.0.0.2:7"));
  seeker.on_unlinked("hub");
  EXPECT_THAT(leads_of(seeker), IsEmpty());
}

TEST_F(Seekers, SayWhyANameCannotBeReached) {
  EXPECT_EQ(seeker.describe_search("model-1"), "no neighbour knows of it, of 1 asked");
  seeker.on_notice("hub", notice(kFound, "model-1"));
  EXPECT_CONTAINS(seeker.describe_search("model-1"), "'hub' knows 'model-1', but no address");
  seeker.on_notice("hub", notice(kFound, "model-1", {"10.0.0.1:7"}));
  EXPECT_EQ(seeker.describe_search("model-1"), "");
}

}  // namespace
}  // namespace oxcart::rpc
