-- This module handles a problem's dtypes: their defaults, which go together, and how a name spells them. A "narrow"
-- dtype has 8 bits or fewer.
--
--   dtype, k_dtype, v_dtype        as the caller stores Q, K and V
--   precision, v_precision         what the variant first quantises them to
--   q_format, k_format, v_format   as the attention kernel then reads them
--   half                           the 16-bit dtype of the rest: O, the bias, and what is unpacked
local dtypes = require "specs/dtypes"
local features = require "templates/features"

local formats = {
  NAMES = { "fp16", "bf16", "e4m3", "e5m2", "mxfp8", "nvfp4", "int8", "int4" },
  OPTIONS = { "k_dtype", "v_dtype", "precision", "v_precision" }, -- false where they are the default
}

local PREFIXES = { k_dtype = "k_", v_dtype = "v_", precision = "qk_", v_precision = "pv_" }

local function record(name)
  return dtypes[name] or { name = name, is_unknown = true }
end

-- Fills in the default dtypes. It takes names, and leaves dtype records in `dtype`, `half` and the three formats.
function formats.complete(p)
  local function settle(option, usual)
    p[option] = p[option] ~= "same" and p[option] ~= usual and p[option] or false
    return p[option] or usual
  end
  local k = settle("k_dtype", p.dtype)
  local v = settle("v_dtype", record(k).is_integer and "bf16" or k)
  local qk = settle("precision", p.dtype)
  local pv = settle("v_precision", p.precision and not record(qk).is_integer and qk or p.dtype)
  p.quantises = qk ~= p.dtype or pv ~= p.dtype
  p.q_format, p.k_format, p.v_format = record(qk), record(p.quantises and qk or k), record(p.quantises and pv or v)
  p.dtype = record(p.dtype)
  local wide_input = not p.dtype.is_narrow and p.dtype.name or not record(v).is_narrow and v
  p.usual_out_dtype = wide_input or "bf16"
  p.out_dtype = p.out_dtype or p.usual_out_dtype
  p.half = record(wide_input or p.out_dtype == "fp16" and "fp16" or "bf16")
  p.is_narrow = p.k_format.is_narrow or p.v_format.is_narrow or false
  p.is_block_scaled = (p.k_format.block or p.v_format.block) ~= nil
end

local function check_pairs(p)
  local q, k, v = p.q_format, p.k_format, p.v_format
  if p.quantises and (p.dtype.is_narrow or p.k_dtype or p.v_dtype) then
    return "precision needs Q, K and V in one 16-bit dtype"
  elseif q ~= k and (q.is_narrow or not k.is_narrow or k.is_integer) then
    local message = "k_dtype is %s, but dtype is %s; only 16-bit queries take other keys, in a narrow float"
    return message:format(k.name, q.name)
  elseif not q.is_narrow and q ~= p.half then
    return ("precision is %s; it must be a narrow dtype"):format(q.name)
  elseif v.is_integer or not v.is_narrow and v ~= p.half then
    local field = p.quantises and "v_precision" or "v_dtype"
    return ("%s is %s; it must be %s or a narrow float"):format(field, v.name, p.half.name)
  elseif p.out_dtype ~= p.half.name and p.out_dtype ~= "fp32" then
    return ("out_dtype is %s; it must be %s or fp32"):format(p.out_dtype, p.half.name)
  end
end

local function check_wide(p)
  local field = p.head_dim > p.v_head_dim and "head_dim" or "v_head_dim"
  if p.q_format.is_narrow or p.quantises or p.k_format ~= p.v_format or p.k_format.block then
    local message = "%s is %d; in low precision it is at most 256, unless Q has 16 bits and K and V one FP8 dtype"
    return message:format(field, p[field])
  elseif p.slice_dim < p.v_head_dim and p.slice_dim % 64 ~= 0 then
    return ("v_head_dim is %d; with %s it must be at most 256, or 384 or 512"):format(p.v_head_dim, p.v_format.name)
  end
end

local function check_uses(p)
  local narrow = p.k_format.is_narrow and p.k_format or p.v_format
  local what = p.quantises and "precision" or ("dtype '%s'"):format(narrow.name)
  local use = p.pass == "backward" and "the backward pass: low precision has no gradient"
    or features.needing_16_bits(p)
    or (p.quantises or narrow.is_integer) and (p.cached and "a cache" or p.pass == "decode" and "the decode pass")
  if use then
    return ("%s is not supported with %s"):format(what, use)
  end
  for _, side in ipairs { { "head_dim", p.k_format }, { "v_head_dim", p.v_format } } do
    local field, format = side[1], side[2]
    local multiple = (format.block or format.bits == 4) and 32 or format.is_narrow and 16 or 8
    if p[field] % multiple ~= 0 then
      local name = format.is_narrow and format.name or narrow.name
      return ("%s is %d; with %s it must be a multiple of %d"):format(field, p[field], name, multiple)
    end
  end
  return p.is_wide and check_wide(p) or nil
end

-- Returns why no kernel can serve the problem's dtypes, or nothing.
function formats.check(p)
  for _, format in ipairs { p.dtype, p.k_format, p.v_format } do
    if format.is_unknown then
      return ("dtype '%s' is not supported for Q, K or V"):format(format.name)
    end
  end
  return check_pairs(p) or p.is_narrow and check_uses(p) or nil
end

function formats.add_words(p, words)
  for _, option in ipairs(formats.OPTIONS) do
    words[#words + 1] = p[option] and PREFIXES[option] .. p[option] or nil
  end
  words[#words + 1] = p.out_dtype ~= p.usual_out_dtype and p.out_dtype or nil
end

function formats.read_word(p, word)
  local prefix, name = word:match "^(%l*_?)(.*)$"
  for _, option in ipairs(formats.OPTIONS) do
    p[option] = prefix == PREFIXES[option] and name or p[option]
  end
  p.out_dtype = (word == "fp32" or word == "fp16") and word or p.out_dtype
end

return formats
