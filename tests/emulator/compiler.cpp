// Stands in for NVRTC. It builds unchanged kernel source into a host shared object, with ptx.h in place of ptx/.
#include <dlfcn.h>
#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstring>
#include <filesystem>
#include <fstream>
#include <map>
#include <regex>
#include <sstream>
#include <vector>

namespace {

namespace fs = std::filesystem;

enum Result { SUCCESS = 0, COMPILATION_FAILED = 6 };

const struct {
  const char *path, *text;
} host_headers[] = {
#include "embedded_headers.inc"
};

struct Program {
  std::map<std::string, std::string> files;
  std::string source, code, log;
};

std::string read_file(const fs::path& path) {
  std::ostringstream text;
  text << std::ifstream(path, std::ios::binary).rdbuf();
  return text.str();
}

void write_file(const fs::path& path, const std::string& text) {
  fs::create_directories(path.parent_path());
  std::ofstream(path, std::ios::binary) << text;
}

// Returns the program's source, followed by an entry point for each kernel. All entry points have the same type.
std::string main_file(const Program& program, const std::string& target) {
  static const std::regex kernel(R"(^__global__\s+void\s+(?:__launch_bounds__\([^)]*\)\s*)?(\w+)\s*\()");
  std::ostringstream text;
  text << "#include \"ptx.h\"\n#include \"" << program.source << "\"\n#pragma GCC visibility push(default)\n"
       << "extern \"C\" const char emulated_target[] = \"" << target << "\";\n";
  for (const auto& [path, content] : program.files) {
    for (size_t at = 0; (at = content.find("__global__", at)) != std::string::npos; at++) {
      const std::string head = content.substr(at, 400);
      std::smatch found;
      if (!std::regex_search(head, found, kernel)) continue;
      text << "extern \"C\" void emulate_" << found[1] << "(const void* a) { call_kernel(" << found[1] << ", a); }\n";
    }
  }
  return text.str();
}

bool run(const std::vector<std::string>& words, const fs::path& log) {
  std::vector<char*> arguments;
  arguments.reserve(words.size() + 1);
  for (const std::string& word : words) arguments.push_back(const_cast<char*>(word.c_str()));
  arguments.push_back(nullptr);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, log.c_str(), O_WRONLY | O_CREAT, 0600);
  pid_t child = 0;
  const int error = posix_spawnp(&child, arguments[0], &actions, nullptr, arguments.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (error) write_file(log, "cannot run " + words[0] + ": " + strerror(error));
  int status = 1;
  return !error && waitpid(child, &status, 0) == child && status == 0;
}

bool compile_in(const fs::path& folder, const std::string& target, Program& program) {
  for (const auto& [path, text] : program.files) write_file(folder / path, path.rfind("ptx/", 0) == 0 ? "" : text);
  for (const auto& header : host_headers) write_file(folder / header.path, header.text);
  write_file(folder / "main.cpp", main_file(program, target));

  Dl_info emulator;
  dladdr(host_headers, &emulator);
  // -Og compiles in half the time of -O1, and its kernels are hardly slower, since instructions run in the emulator.
  const bool compiled = run({access(HOST_COMPILER, X_OK) == 0 ? HOST_COMPILER : "c++", "-std=c++17", "-Og", "-shared",
                             "-fPIC", "-fvisibility=hidden", "-ffp-contract=off", "-Wno-psabi", "-s", "-I", folder,
                             "-o", folder / "kernel.so", folder / "main.cpp", emulator.dli_fname},
                            folder / "log");
  program.log = read_file(folder / "log");
  const std::string object = read_file(folder / "kernel.so");
  const uint64_t size = object.size();
  program.code = std::string(reinterpret_cast<const char*>(&size), sizeof size) + object;
  return compiled;
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

Result nvrtcVersion(int* major, int* minor) { return *major = *minor = 0, SUCCESS; }

Result nvrtcCreateProgram(Program** program, const char* source, const char* name, int header_count,
                          const char* const* headers, const char* const* header_names) {
  *program = new Program{{{name, source}}, name, {}, {}};
  for (int i = 0; i < header_count; i++) (*program)->files[header_names[i]] = headers[i];
  return SUCCESS;
}

Result nvrtcCompileProgram(Program* program, int option_count, const char* const* options) {
  std::string target;
  for (int i = 0; i < option_count; i++) {
    if (strncmp(options[i], "-arch=", 6) == 0) target = options[i] + 6;
  }
  bool compiled = false;
  try {
    std::string folder = fs::temp_directory_path() / "flashkiln-XXXXXX";
    if (!mkdtemp(folder.data())) throw std::runtime_error("cannot make the folder " + folder);
    compiled = compile_in(folder, target, *program);
    fs::remove_all(folder);
  } catch (const std::exception& error) {
    program->log = error.what();
  }
  return compiled ? SUCCESS : COMPILATION_FAILED;
}

Result nvrtcGetProgramLogSize(Program* program, size_t* size) { return *size = program->log.size(), SUCCESS; }
Result nvrtcGetProgramLog(Program* program, char* log) { return program->log.copy(log, std::string::npos), SUCCESS; }
Result nvrtcGetCUBINSize(Program* program, size_t* size) { return *size = program->code.size(), SUCCESS; }
Result nvrtcGetCUBIN(Program* program, char* code) { return program->code.copy(code, std::string::npos), SUCCESS; }
Result nvrtcGetPTXSize(Program* program, size_t* size) { return nvrtcGetCUBINSize(program, size); }
Result nvrtcGetPTX(Program* program, char* code) { return nvrtcGetCUBIN(program, code); }

Result nvrtcDestroyProgram(Program** program) {
  delete *program;
  *program = nullptr;
  return SUCCESS;
}

}  // extern "C"
#pragma GCC visibility pop
