-- Turns a variant's source into text that can share a program with any other variant's.
local kernels = {}

-- Returns the path that an #include in the file `from` names.
local function resolve(from, name)
  local path = from:match "^(.-)[^/]*$" .. name
  while path:find "[^/]+/%.%./" do
    path = path:gsub("[^/]+/%.%./", "", 1)
  end
  return path
end

-- Returns a file's text with each header in the place of its first #include.
local function with_headers(files, path, seen)
  local text = files[path]:gsub("\r\n", "\n")
  seen[path] = text:find "#pragma once\n"
  return (text:gsub("#pragma once\n", ""):gsub('#include "([^"\n]+)"[^\n]*\n', function(name)
    local header = resolve(path, name)
    if seen[header] then
      return ""
    elseif not files[header] then
      error(("%s includes %s, which is missing"):format(path, name), 0)
    end
    return ("\n// ---- %s\n%s// ---- end of %s\n\n"):format(header, with_headers(files, header, seen), header)
  end))
end

-- Returns the whole source of a variant, for the inside of `namespace`. Its kernels lose their C linkage, and have
-- bodies only where the macro FK_IS_TARGET is true, so that nvcc can compile the file for other architectures too.
function kernels.source(files, path, namespace)
  local text = with_headers(files, path, {}):gsub("([%s{(,])::(%a)", "%1::" .. namespace .. "::%2")
  text = text:gsub('extern "C" (__global__[^{;]*)(%b{})', function(head, body)
    return ("%s{\n#if FK_IS_TARGET\n%s\n#else\n  __trap();\n#endif\n}"):format(head, body:match "^{\n?(.-)%s*}$")
  end)
  return text
end

-- Returns the preprocessor's condition that nvcc is compiling for a descriptor's target.
function kernels.target_condition(target)
  local kind, number, suffix = target:match "^(%l+)_(%d+)(%l?)$"
  if not kind then
    error(("the target '%s' is no architecture that nvcc knows"):format(target), 0)
  elseif suffix == "a" then
    return ("defined(__CUDA_ARCH_FEAT_SM%s_ALL)"):format(number)
  elseif suffix == "f" then
    return ("defined(__CUDA_ARCH_FAMILY_SPECIFIC__) && __CUDA_ARCH_FAMILY_SPECIFIC__ == %s0"):format(number)
  end
  return ("defined(__CUDA_ARCH__) && __CUDA_ARCH__ %s %s0"):format(kind == "compute" and ">=" or "==", number)
end

-- Returns nvcc's flag for a descriptor's target.
function kernels.target_flag(target)
  return ("-gencode=arch=%s,code=%s"):format(target:gsub("^sm", "compute"), target)
end

return kernels
