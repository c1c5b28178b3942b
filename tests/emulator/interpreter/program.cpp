// Parses PTX as compilers write it: one statement for each semicolon, with labels that are local to their braces.
#include "program.h"

#include <algorithm>
#include <sstream>

namespace interpreter {

namespace {

using Labels = std::map<std::pair<size_t, std::string>, size_t>;  // instructions' indices, by scope and name

struct Statement {
  std::string text;
  std::vector<size_t> scopes;
};

std::vector<std::string> split(const std::string& text, const std::string& separators) {
  std::vector<std::string> words;
  for (size_t end = 0, at = 0; (at = text.find_first_not_of(separators, end)) != std::string::npos;) {
    end = text.find_first_of(separators, at);
    words.push_back(text.substr(at, end - at));
  }
  return words;
}

// Returns the text without comments, and without the .loc lines, which have no semicolon.
std::string without_remarks(const std::string& ptx) {
  std::istringstream lines(ptx);
  std::string text;
  for (std::string line; std::getline(lines, line);) {
    text += line.substr(0, std::min(line.find("//"), line.find("\t.loc\t"))) + ' ';
  }
  return text;
}

std::vector<Statement> read_statements(const std::string& text, Labels& labels) {
  std::vector<Statement> statements;
  size_t at = text.find('{', text.find(".entry")) + 1;
  for (std::vector<size_t> scopes = {at}; !scopes.empty(); at++) {
    at = text.find_first_not_of(" \t", at);
    const size_t word_end = text.find_first_of(" \t;", at);
    if (text.at(at) == '{') {
      scopes.push_back(at);
    } else if (text[at] == '}') {
      scopes.pop_back();
    } else if (text[word_end - 1] == ':') {
      labels[{scopes.back(), text.substr(at, word_end - 1 - at)}] = statements.size();
      at = word_end;
    } else {
      const size_t end = text.find(';', at);
      if (text[at] != '.') statements.push_back({text.substr(at, end - at), scopes});
      at = end;
    }
  }
  return statements;
}

Term read_term(const std::string& text, const Statement& statement, const Labels& labels, Program& program) {
  Term term;
  for (const std::string& word : split(text, "+ \t")) {
    const auto defines = [&](size_t scope) { return labels.count({scope, word}) > 0; };
    const auto scope = std::find_if(statement.scopes.rbegin(), statement.scopes.rend(), defines);
    if (scope != statement.scopes.rend()) {
      term.constant = labels.at({*scope, word});
    } else if (word.find("_param_") != std::string::npos) {
      term.constant += PARAMETER_BYTES * std::stoull(word.substr(word.rfind('_') + 1));
    } else if (word.rfind("0f", 0) == 0) {
      term.constant += std::stoull(word.substr(2), nullptr, 16);
    } else if (word[0] == '-' || std::isdigit(word[0])) {
      term.constant += std::stoull(word, nullptr, 0);
    } else {  // a register, or the name of shared memory, which then serves as a register that stays 0
      term.number = program.registers.emplace(word, program.registers.size()).first->second;
    }
  }
  return term;
}

Instruction read_instruction(const Statement& statement, const Labels& labels, Program& program) {
  Instruction instruction;
  std::istringstream words(statement.text);
  words >> instruction.name;
  if (instruction.name[0] == '@') {
    instruction.skipping = instruction.name[1] == '!';
    instruction.guard = read_term(instruction.name.substr(1 + instruction.skipping), statement, labels, program);
    words >> instruction.name;
  }
  instruction.parts = split(instruction.name, ".");
  for (std::string text; words >> std::ws, !words.eof();) {
    const int opening = words.peek();
    std::getline(words, text, opening == '{' ? '}' : opening == '[' ? ']' : ',');
    Operand operand = {{}, opening == '['};
    for (const std::string& item : split(text, ",|{}[")) {
      if (!split(item, " \t").empty()) operand.terms.push_back(read_term(item, statement, labels, program));
    }
    if (!operand.terms.empty()) instruction.operands.push_back(operand);
  }
  return instruction;
}

}  // namespace

bool Instruction::has(const std::string& part) const { return std::count(parts.begin(), parts.end(), part) > 0; }

Program::Program(const std::string& ptx) {
  Labels labels;
  for (const Statement& statement : read_statements(without_remarks(ptx), labels)) {
    instructions.push_back(read_instruction(statement, labels, *this));
  }
}

}  // namespace interpreter
