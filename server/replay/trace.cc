#include "server/replay/trace.h"

#include <absl/container/flat_hash_set.h>
#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <absl/strings/str_replace.h>
#include <absl/strings/str_split.h>
#include <absl/strings/strip.h>

#include <cmath>
#include <map>
#include <nlohmann/json.hpp>

#include "common/limits.h"
#include "common/status.h"
#include "common/text.h"

namespace kvdepot::replay {
namespace {

using nlohmann::json;

constexpr const char* kByteOrderMark = "\xEF\xBB\xBF";

// Does not print an array or an object, which may be nested without limit.
std::string Describe(const json& value) {
  if (value.is_structured()) return fmt::format("an {}", value.type_name());
  return value.is_string() ? "the text " + Quote(value.get<std::string>()) : value.dump();
}

absl::StatusOr<const json*> Field(const json& request, const char* name,
                                  bool (json::*is_right)() const noexcept, const char* right) {
  const auto found = request.find(name);
  if (found == request.end()) return InvalidArgument("{} is missing", name);
  if (std::invoke(is_right, *found)) return &*found;
  return InvalidArgument("{} must be {}, not {}", name, right, Describe(*found));
}

// Also as a spreadsheet or pandas writes it: 6758.0. From 2^53 on, that form has lost digits.
std::optional<uint64_t> WholeNumber(const json& value) {
  if (value.is_number_integer()) return value.get<uint64_t>();
  if (!value.is_number_float()) return std::nullopt;
  const double number = value.get<double>();
  if (number != std::floor(number) || std::abs(number) >= 0x1p53) return std::nullopt;
  return static_cast<int64_t>(number);
}

absl::StatusOr<uint64_t> Tokens(const json& request, const char* name) {
  constexpr const char* kRight = "a whole number of tokens";
  KVD_ASSIGN_OR_RETURN(const json* value, Field(request, name, &json::is_number, kRight));
  if (const std::optional<uint64_t> tokens = WholeNumber(*value); tokens && *value >= 0)
    return *tokens;
  return InvalidArgument("{} must be {}, not {}", name, kRight, Describe(*value));
}

absl::Status CheckIsNotPacked(std::string_view text) {
  constexpr std::array<std::array<std::string_view, 3>, 5> kFormats = {
      {{"\x1F\x8B", "gzip", "zcat"},
       {"\xFD\x37zXZ", "xz", "xzcat"},
       {"\x28\xB5\x2F\xFD", "zstd", "zstdcat"},
       {"BZh", "bzip2", "bzcat"},
       {"PK\x03\x04", "zip", "unzip -p"}}};
  for (const auto& [magic, format, program] : kFormats) {
    if (!text.starts_with(magic)) continue;
    return InvalidArgument("it is compressed with {}; use a pipe: `{} FILE | kvdepot replay -`",
                           format, program);
  }
  return absl::OkStatus();
}

class Reader {
 public:
  explicit Reader(uint32_t& block_tokens) : block_tokens_(block_tokens) {}

  absl::Status ReadLines(const std::string& text) {
    size_t number = 0;
    for (absl::string_view line : absl::StrSplit(text, '\n')) {
      ++number;
      line = absl::StripAsciiWhitespace(absl::StripPrefix(line, kByteOrderMark));
      if (line.empty()) continue;
      const json request = json::parse(line, nullptr, /*allow_exceptions=*/false);
      const absl::Status status =
          request.is_object() ? Add(request)
                              : InvalidArgument("expected one whole JSON object in UTF-8, not {}",
                                                Quote(std::string(line)));
      if (!status.ok()) return Within(fmt::format("line {}", number), status);
    }
    return absl::OkStatus();
  }

  absl::Status ReadArray(const std::string& text) try {
    size_t number = 0;
    for (const json& request : json::parse(text)) {
      ++number;
      const absl::Status status =
          request.is_object() ? Add(request)
                              : InvalidArgument("expected an object, not {}", Describe(request));
      if (!status.ok()) return Within(fmt::format("request {} of the array", number), status);
    }
    return absl::OkStatus();
  } catch (const json::exception& error) {
    return InvalidArgument("it is not one whole JSON array in UTF-8: {}", Quote(error.what()));
  }

  Trace Take() {
    Trace trace;
    for (auto& [time, prompt] : by_time_)
      trace.push_back({time - by_time_.begin()->first, std::move(prompt)});
    return trace;
  }

 private:
  absl::Status ReadBlockTokens(const json& request) {
    if (!request.contains("block_tokens")) return absl::OkStatus();
    KVD_ASSIGN_OR_RETURN(const uint64_t tokens, Tokens(request, "block_tokens"));
    if (tokens == 0 || tokens > limits::kChunkTokens ||
        (!by_time_.empty() && tokens != block_tokens_)) {
      return InvalidArgument(
          "block_tokens is {}, where {} was expected; replay needs one size, so trace one model at "
          "a time",
          tokens, block_tokens_);
    }
    block_tokens_ = tokens;
    return absl::OkStatus();
  }

  absl::Status Add(const json& request) {
    KVD_RETURN_IF_ERROR(ReadBlockTokens(request));
    KVD_ASSIGN_OR_RETURN(const json* time,
                         Field(request, "timestamp", &json::is_number, "a number"));
    KVD_ASSIGN_OR_RETURN(const uint64_t tokens, Tokens(request, "input_length"));
    KVD_ASSIGN_OR_RETURN(const json* ids, Field(request, "hash_ids", &json::is_array, "an array"));
    const uint64_t blocks = tokens / block_tokens_;
    if (ids->size() < blocks || ids->size() > blocks + 1) {  // The last block may be partial.
      return InvalidArgument(
          "{} hash_ids do not fit an input_length of {} in blocks of {} tokens; give the trace's "
          "block size with --block-tokens",
          ids->size(), tokens, block_tokens_);
    }
    Prompt prompt;
    for (const json& id : *ids) {
      const std::optional<uint64_t> number = WholeNumber(id);
      if (!number)
        return InvalidArgument("hash_ids must be integers of up to 64 bits, not {}", Describe(id));
      if (prompt.size() < blocks) prompt.push_back(*number);
    }
    by_time_.emplace(time->get<double>() / 1000, std::move(prompt));
    return absl::OkStatus();
  }

  uint32_t& block_tokens_;
  std::multimap<double, Prompt> by_time_;  // Keeps the order of the file among equals.
};

}  // namespace

absl::StatusOr<Trace> ReadTrace(std::istream& input, uint32_t& block_tokens) {
  std::string text;
  for (std::array<char, 65536> buffer{}; input.read(buffer.data(), buffer.size()).gcount() > 0;) {
    text.append(buffer.data(), input.gcount());
  }
  if (input.bad()) return SystemError("cannot read it");
  KVD_RETURN_IF_ERROR(CheckIsNotPacked(text));
  absl::StrReplaceAll({{"\r\n", "\n"}, {"\r", "\n"}}, &text);

  Reader reader(block_tokens);
  const bool is_array = absl::StartsWith(
      absl::StripLeadingAsciiWhitespace(absl::StripPrefix(text, kByteOrderMark)), "[");
  KVD_RETURN_IF_ERROR(is_array ? reader.ReadArray(text) : reader.ReadLines(text));
  Trace trace = reader.Take();
  if (CountBlocks(trace) > 0) return trace;
  return InvalidArgument("it has no request with a whole block of {} tokens", block_tokens);
}

uint64_t CountBlocks(const Trace& trace) {
  uint64_t blocks = 0;
  for (const auto& [seconds, prompt] : trace) blocks += prompt.size();
  return blocks;
}

uint64_t CountDistinctBlocks(const Trace& trace) {
  absl::flat_hash_set<uint64_t> ids;
  for (const auto& [seconds, prompt] : trace) ids.insert(prompt.begin(), prompt.end());
  return ids.size();
}

}  // namespace kvdepot::replay
