#pragma once

#include <memory>
#include <string>

#include "replay/replay_table.h"

namespace oxcart {

/// Writes and reads the format that docs/replay.md specifies. `interrupt` may be null.
class ReplayFile {
 public:
  static void save(ReplayTable& table, const std::string& path, Interrupt interrupt);
  static std::shared_ptr<ReplayTable> load(const std::string& path, Interrupt interrupt);

 private:
  class Stream;

  static void write(ReplayTable& table, Stream& file);
  static std::shared_ptr<ReplayTable> read(Stream& file);
};

}  // namespace oxcart
