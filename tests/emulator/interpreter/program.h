// The parsed PTX of one kernel.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "../include/instructions.h"

namespace interpreter {

using emulator::u32;
using emulator::u64;

// The value of a Term is that of a register plus a constant. Register 0 is always 0.
struct Term {
  size_t number = 0;
  u64 constant = 0;
};

// An operand has one term, or one for each item of a list such as {%r1, %r2}.
struct Operand {
  std::vector<Term> terms;
  bool is_address = false;
};

struct Instruction {
  std::string name;                // the whole opcode, such as "ld.global.v4.b32"
  std::vector<std::string> parts;  // and its parts between the dots
  std::vector<Operand> operands;   // a label is the constant of its instruction's index
  Term guard;                      // the instruction is skipped if this equals `skipping`
  u64 skipping = 1;

  bool has(const std::string& part) const;
};

// Parameter i lies at this many bytes times i, and the one array of shared memory at address 0.
constexpr u64 PARAMETER_BYTES = 256;

struct Program {
  std::vector<Instruction> instructions;
  std::map<std::string, size_t> registers = {{"", 0}, {"%tid.x", 1}, {"%ctaid.x", 2}};

  explicit Program(const std::string& ptx);
};

}  // namespace interpreter
