-- About how many more registers a thread needs for a variant's features. Default tilings leave room for them.
local COSTS = {
  is_ragged = 4,
  gathers = 6,
  is_custom = 14,
  holes = 6,
  positions = 10,
  tree = 8,
  soft_cap = 10,
  alibi = 10,
  bias = 30,
  fp32_bias = 20,
  dropout = 20,
}

return function(v)
  local registers = v.mask == "window" and 4 or 0
  registers = registers + (v.precision == "nvfp4" and 20 or v.quantises and 6 or 0) -- to restore scores and LSE
  for feature, cost in next, COSTS do
    registers = registers + (v[feature] and cost or 0)
  end
  return registers
end
