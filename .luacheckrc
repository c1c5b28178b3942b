std = "lua54"
max_line_length = 120
files["generator"] = { read_globals = { "host" } }
files["specs"] = { read_globals = { "attention", "tensor", "scalar", "abs", "clamp", "eq", "tanh" } }
files["benchmarks"] = { read_globals = { "attention" } }
files["examples"] = { read_globals = { "attention" } }
