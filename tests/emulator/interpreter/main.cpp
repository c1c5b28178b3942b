// Interprets the PTX of another compiler's kernel on the emulated GPU, as one CTA of four warps:
//
//   interpreter KERNEL.ptx MEMORY SHARED_BYTES early|late ADDRESS...
//
// The file MEMORY is global memory, and is rewritten. The kernel's parameters are pointers into it.
//
// This file knows only plain arithmetic, loads and stores. Every matrix, barrier and tcgen05 instruction goes to the
// function that the emulator uses for flashkiln's kernels. A right result thus shows that the emulator and the other
// compiler read the PTX manual alike.
#include <cstring>
#include <fstream>
#include <iostream>
#include <sstream>

#include "../machine.h"
#include "program.h"

namespace interpreter {

namespace {

using namespace emulator;

struct Job {
  Program program;
  mutable std::string parameters, memory;
};

template <class To, class From>
To same_bits(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// A type is a letter and a count of bits, as in "s32", or else "pred".
int bits_of(const std::string& type) { return type == "pred" ? 1 : std::stoi(type.substr(1)); }

// Cuts a value to a count of bits, and extends it to 64 again.
u64 extended(u64 value, u64 bits, bool is_signed) {
  value <<= 64 - bits;
  return is_signed ? static_cast<long long>(value) >> (64 - bits) : value >> (64 - bits);
}

class Executor {
 public:
  explicit Executor(const Job& job) : job(job), registers(job.program.registers.size()) {
    registers[job.program.registers.at("%tid.x")] = thread_index();
    registers[job.program.registers.at("%ctaid.x")] = cta_index();
  }

  void run() {
    while (next < job.program.instructions.size()) {
      now = &job.program.instructions[next++];
      if (value(now->guard) != now->skipping) execute();
    }
  }

 private:
  struct Load {
    const Operand* to;
    std::vector<u32> words;
  };

  const Job& job;
  std::vector<u64> registers;
  std::deque<Load> loads;  // from tensor memory, since the last wait for them
  const Instruction* now = nullptr;
  size_t next = 0;

  u64 value(const Term& term) const { return registers[term.number] + term.constant; }
  u64 wide(size_t operand, size_t item = 0) const { return value(now->operands.at(operand).terms.at(item)); }
  u32 word(size_t operand, size_t item = 0) const { return static_cast<u32>(wide(operand, item)); }
  size_t count(size_t operand) const { return now->operands.at(operand).terms.size(); }
  void set(u64 result, size_t item = 0) { registers[now->operands[0].terms.at(item).number] = result; }

  std::vector<u32> words(size_t operand) const {
    std::vector<u32> all(count(operand));
    for (size_t i = 0; i < all.size(); i++) all[i] = word(operand, i);
    return all;
  }

  void set_all(const Operand& operand, const u32* results) {
    for (const Term& term : operand.terms) registers[term.number] = *results++;
  }

  bool is(const char* prefix) const { return now->name.rfind(prefix, 0) == 0; }
  [[noreturn]] void refuse() const { fault("the interpreter does not know %s", now->name.c_str()); }

  void execute() {
    if (is("bra")) {
      next = wide(0);
    } else if (is("ret")) {
      next = job.program.instructions.size();
    } else if (is("ld.") || is("st.")) {
      access();
    } else if (is("tcgen05.")) {
      execute_tcgen05();
    } else if (is("mma.")) {
      multiply_scaled();
    } else if (now->has("sync") || is("mbarrier.") || is("fence.")) {
      synchronise();
    } else if (is("mov.")) {
      move();
    } else if (is("cvt.rn.")) {
      convert_pair();
    } else {
      set(compute());
    }
  }

  void access() {
    const bool is_load = is("ld.");
    const u32 bytes = bits_of(now->parts.back()) / 8, first = word(is_load);
    std::string& space = now->has("param") ? job.parameters : job.memory;
    for (u32 i = 0; i < count(!is_load); i++) {
      const u32 address = first + i * bytes;
      const bool is_shared = now->has("shared");
      if (!is_shared && size_t{address} + bytes > space.size()) fault("address %u is out of bounds", address);
      char* const at = is_shared ? shared_bytes(*machine.thread->cta, address, bytes, bytes) : &space[address];
      u64 item = is_load ? 0 : wide(1, i);
      is_load ? memcpy(&item, at, bytes) : memcpy(at, &item, bytes);
      if (is_load) set(item, i);
    }
  }

  // A list on either side of a move holds the parts of the value, lowest first.
  void move() {
    const u64 bits = bits_of(now->parts.back()), from = bits / count(1), to = bits / count(0);
    u64 whole = 0;
    for (size_t i = 0; i < count(1); i++) whole |= extended(wide(1, i), from, false) << i * from;
    for (size_t i = 0; i < count(0); i++) set(extended(whole >> i * to, to, false), i);
  }

  void convert_pair() {
    const float high = same_bits<float>(word(1)), low = same_bits<float>(word(2));
    if (is("cvt.rn.satfinite.e4m3x2.f32"))
      return set(encode_narrow(Dtype::E4M3, high) << 8 | encode_narrow(Dtype::E4M3, low));
    if (!is("cvt.rn.bf16x2.f32") && !is("cvt.rn.f16x2.f32")) refuse();
    const Dtype dtype = now->has("bf16x2") ? Dtype::BF16 : Dtype::FP16;
    set(encode(dtype, high, false) << 16 | encode(dtype, low, false));
  }

  u64 compute() const {
    const std::string& type = now->parts.back();
    if (type[0] == 'f') refuse();
    const u64 bits = bits_of(type);
    const auto x = [&](size_t i) { return extended(wide(i), bits, type[0] == 's'); };
    const auto signed_x = [&](size_t i) { return static_cast<long long>(x(i)); };
    if (is("add.")) return x(1) + x(2);
    if (is("neg.")) return -x(1);
    if (is("mul.lo.") || is("mul.wide.")) return x(1) * x(2);
    if (is("mad.lo.") || is("mad.wide.")) return x(1) * x(2) + wide(3);
    if (is("and.")) return x(1) & x(2);
    if (is("or.")) return x(1) | x(2);
    if (is("xor.")) return x(1) ^ x(2);
    if (is("shl.")) return x(1) << word(2);
    if (is("shr.")) return type[0] == 's' ? signed_x(1) >> word(2) : x(1) >> word(2);
    if (is("bfe.")) return extended(x(1) >> word(2), word(3), type[0] == 's');
    if (is("cvt.u") || is("cvt.s")) return x(1);
    if (is("selp.")) return wide(3) ? x(1) : x(2);
    if (is("setp.eq.")) return x(1) == x(2);
    if (is("setp.ne.")) return x(1) != x(2);
    if (is("setp.lt.")) return type[0] == 's' ? signed_x(1) < signed_x(2) : x(1) < x(2);
    if (now->name != "prmt.b32" || word(3) & 0x8888) refuse();
    u64 result = 0;
    for (int i = 0; i < 4; i++) result |= ((x(2) << 32 | x(1)) >> 8 * (word(3) >> 4 * i & 7) & 0xff) << 8 * i;
    return result;
  }

  void synchronise() {
    if (is("bar.sync")) {
      named_barrier(static_cast<int>(word(0)), machine.launch.threads, true);
    } else if (is("mbarrier.init.")) {
      barrier_init(word(0), word(1));
    } else if (is("mbarrier.try_wait.parity.")) {
      barrier_wait(word(1), word(2)), set(1);
    } else if (is("fence.proxy.async")) {
      fence_shared_for_async();
    } else if (is("elect.sync")) {
      ballot(true), set(thread_index() % LANES == 0, 1);
    } else if (is("shfl.sync.idx.")) {
      set(shuffle(word(1), static_cast<int>(word(2))));
    } else if (is("ldmatrix.sync.aligned.m8n8.")) {
      u32 results[4];  // the emulator always loads four matrices, so fewer are loaded again
      load_matrices(shuffle(word(1), thread_index() % static_cast<int>(8 * count(0))), results, now->has("trans"));
      set_all(now->operands[0], results);
    } else if (is("stmatrix.") && !now->has("trans")) {
      store_matrices(word(0), words(1).data(), static_cast<int>(count(1)));
    } else if (!is("mbarrier.inval.")) {
      refuse();
    }
  }

  // The operands are D, A, B, C, A's scales, their {byte, lane}, B's scales, and theirs.
  void multiply_scaled() {
    const bool is_fp4 = now->has("scale_vec::4X");
    if ((!is_fp4 && !now->has("scale_vec::1X")) || word(5, 0) != word(7, 0) || word(5, 1)) refuse();
    const Dtype dtype = is_fp4 ? Dtype::E2M1 : Dtype::E4M3;
    auto sums = same_bits<std::array<float, 4>>(std::array{word(3, 0), word(3, 1), word(3, 2), word(3, 3)});
    mma_narrow({dtype, dtype, sums.data(), words(1).data(), words(2).data(), true, word(4), word(6),
                static_cast<int>(word(5, 0)), static_cast<int>(word(7, 1))});
    set_all(now->operands[0], same_bits<std::array<u32, 4>>(sums).data());
  }

  void execute_tcgen05() {
    if (is("tcgen05.alloc.")) return tensor_allocate(word(0), word(1));
    if (is("tcgen05.relinquish_alloc_permit.")) return tensor_forgo_allocating();
    if (is("tcgen05.dealloc.")) return tensor_free(word(0), word(1));
    if (is("tcgen05.commit.cta_group::1.")) return tensor_commit(word(0));
    if (is("tcgen05.mma.cta_group::1.")) return multiply_in_tensor_memory();
    if (is("tcgen05.st.sync.aligned.32x32b."))
      return tensor_store(word(0), words(1).data(), static_cast<int>(count(1)));
    if (is("tcgen05.wait::st.")) return tensor_wait_stores();
    if (is("tcgen05.ld.sync.aligned.32x32b.")) {
      loads.push_back({now->operands.data(), std::vector<u32>(count(0))});
      return tensor_load(word(1), loads.back().words.data(), static_cast<int>(count(0)));
    }
    if (!is("tcgen05.wait::ld.")) refuse();
    tensor_wait_loads();
    for (; !loads.empty(); loads.pop_front()) set_all(*loads.front().to, loads.front().words.data());
  }

  void multiply_in_tensor_memory() {
    static const std::map<std::string, TensorKind> kinds = {
        {"kind::f16", TensorKind::F16},
        {"kind::f8f6f4", TensorKind::FP8},
        {"kind::mxf8f6f4.block_scale.scale_vec::1X", TensorKind::MXFP8},
        {"kind::mxf4nvf4.block_scale.scale_vec::4X", TensorKind::NVFP4}};
    const auto kind = kinds.find(now->name.substr(now->name.find("kind")));
    if (kind == kinds.end()) refuse();
    const bool is_scaled = now->has("block_scale");
    tensor_multiply({kind->second, word(0), wide(1), wide(2), now->operands[1].is_address, word(3),
                     is_scaled ? word(4) : 0, is_scaled ? word(5) : 0, wide(now->operands.size() - 1) != 0});
  }
};

std::string read_file(const std::string& path) {
  std::ostringstream text;
  text << std::ifstream(path, std::ios::binary).rdbuf();
  return text.str();
}

// Returns why the kernel failed, or an empty string.
std::string interpret(const std::vector<std::string>& arguments) {
  const Job job = {Program(read_file(arguments.at(1))), {}, read_file(arguments.at(2))};
  for (size_t i = 5; i < arguments.size(); i++) {
    const u64 address = std::stoull(arguments[i]);
    job.parameters.append(reinterpret_cast<const char*>(&address), sizeof address);
    job.parameters.append(PARAMETER_BYTES - sizeof address, 0);
  }
  Launch launch = {};
  launch.kernel = [](const void* given) { Executor(*static_cast<const Job*>(given)).run(); };
  launch.argument = &job;
  launch.ctas = launch.cluster = launch.resident_ctas = 1, launch.threads = 4 * LANES;
  launch.shared_bytes = std::stoul(arguments.at(3));
  launch.completion = arguments.at(4) == "early" ? Completion::EARLY : Completion::LATE;
  launch.checks_tensor_fences = false;
  std::string failure = run(launch);
  std::ofstream(arguments[2], std::ios::binary) << job.memory;
  return failure;
}

}  // namespace

}  // namespace interpreter

int main(int count, char** arguments) {
  std::string failure;
  try {
    failure = interpreter::interpret({arguments, arguments + count});
  } catch (const std::exception& error) {
    failure = error.what();
  }
  std::cerr << failure;
  return failure.empty() ? 0 : 1;
}
