-- Copies definitions out of the runtime's C source. A standalone folder checks its arguments and selects its kernels
-- with the runtime's own code, which is therefore also valid C++. The patterns rely on clang-format's layout.
local excerpt = {}

-- The forms of a definition, with @ for its name. Each begins a line.
local FORMS = {
  "typedef %a+ @ %b{} @;",
  "typedef enum %b{} @;",
  "typedef [%w_ ]+ @;",
  "enum {%s*@[^}]*};",
  "#define @[ (].-[^\\]%f[\n]",
  "%a[^\n(]*[ *]@%b() %b{}",
  "%a[^\n(]*[ *]@%b();",
}

-- Returns where a definition begins and ends in the text, with the comment above it and the rest of its last line.
local function find(text, path, name)
  for _, form in ipairs(FORMS) do
    local newline, last = text:find("\n" .. form:gsub("@", name) .. "[^\n]*\n")
    if newline then
      local above = text:sub(1, newline)
      while above:find "\n/[/*][^\n]*\n$" or above:find "\n %*[^\n]*\n$" do
        above = above:gsub("[^\n]*\n$", "")
      end
      return #above + 1, last
    end
  end
  error(("%s does not define %s"):format(path, name))
end

local function read(file)
  local path = "runtime/" .. file
  return host.read_resource(path), path
end

-- Returns the file's definitions of `names`, which are separated by spaces.
function excerpt.only(file, names)
  local text, path = read(file)
  local parts = {}
  for name in names:gmatch "%S+" do
    local first, last = find(text, path, name)
    parts[#parts + 1] = text:sub(first, last - 1)
  end
  return table.concat(parts, "\n\n")
end

-- Returns the whole file without its includes, and without the definitions of `names`.
function excerpt.all_but(file, names)
  local text, path = read(file)
  for name in (names or ""):gmatch "%S+" do
    local first, last = find(text, path, name)
    text = text:sub(1, first - 1) .. text:sub(last + 1)
  end
  text = text:gsub("#include [^\n]*\n", ""):gsub("#pragma once\n", "")
  return ("// ---- %s\n\n%s"):format(path, text:match "^%s*(.*%S)")
end

return excerpt
