-- This module words the warning of a variant that is chosen only because a faster family has never run on a GPU.
local features = require "templates/features"
local formats = require "generator/lua/formats"

local advice = {}

-- Returns the command that tunes a kind of problem. Flags cannot spell functions, so those take their spec.
local function tuning_command(base)
  if base.graph then
    return "flashkiln tune SPEC"
  end
  local words = { "flashkiln tune --dtype", base.dtype.name, "--head-dim", base.head_dim }
  local function add(field, value, usual)
    if value and value ~= usual then
      words[#words + 1] = "--" .. field:gsub("_", "-") .. (value == true and "" or " " .. value)
    end
  end
  add("v_head_dim", base.v_head_dim, base.head_dim)
  add("out_dtype", base.out_dtype, base.usual_out_dtype)
  add("mask", base.mask, "none")
  add("window_left", base.mask == "window" and 1024)
  for _, fields in ipairs { formats.OPTIONS, features.SWITCHES } do
    for _, field in ipairs(fields) do
      add(field, base[field])
    end
  end
  return table.concat(words, " ")
end

-- Returns the text of the descriptor's `advice` statement, for a problem that this unproven family serves too.
function advice.to_tune(base, family_name)
  local text = "the %s kernels for this GPU's own tensor cores have never run on one, so they are not chosen unasked;"
    .. " `%s` checks them here, and selects them if they are right and faster"
  return text:format(family_name, tuning_command(base))
end

return advice
