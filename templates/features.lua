-- The features of attention, with one record for each. A variant's name, its checks, its register budget, its prelude
-- and its descriptor's lines all derive from these records. docs/adding-a-feature.md has a worked example.
--
-- The order of the records is that of the words in a variant's name, of the score modifiers, and of the kernel's
-- arguments. Any field from `registers` on may be a function of the variant, which returns nil where it has no value.
--
--   name             the switch in a spec and in fk_problem, and the word in a variant's name
--   is_on(v)         for a feature that has no switch: whether the variant has it
--   title, field     how a refusal names a feature that has no switch: in words, or by the field that turns it on
--   implies          the switches that it turns on as well
--   lacked_by        the passes that refuse it
--   needs_16_bits    whether it refuses every narrow dtype
--   check(v)         why it does not go with the rest of the problem, or nothing
--   is_additive      whether its modifier only adds to a score something that does not depend on the score
--   registers        about how many more registers a thread needs; default tilings leave room for them
--   properties       fields that the variant gains, from PROPERTIES below. Families ask for these, never for a name.
--   headers          the files that define its types; `forward_headers` and `backward_headers` serve one direction
--   modifier         a type that changes each score, and `filter` one that hides scores; core/score.cuh defines both
--   key_store        a type that finds keys in place of the cache's page table
--   may_read         a CUDA expression that is false for a key that must not be loaded
--   dropout_type, sink_type, score_gradient_type    types that replace the prelude's empty ones
--   arguments        its lines in the descriptor of an attention kernel, each of which becomes a field of Arguments.
--                    As a function, it also gets pointer(tensor, item), which returns the lines of a strided tensor.
--   backward_step    one more launch of the backward: its name, its struct of arguments and its descriptor part
--   determinism      descriptor lines that say when its backward can be deterministic
local block_sparse = require "templates/features/block_sparse/record"
local functions = require "templates/features/functions/records"
local util = require "generator/lua/util"

local MOST_INT = (1 << 31) - 1

-- What a variant may gain from its features. Each is false unless a record sets it.
local PROPERTIES = {
  "is_ragged", -- sequences have lengths of their own, which the kernel reads
  "gathers", -- keys are looked up one by one, since they lie in pages or must not all be read
  "clamps_keys", -- the kernel indexes a tensor by key, and needs the last valid index
  "needs_diagonal", -- the kernel needs the offset of the diagonal as a number
  "reads_score_tensor", -- each score reads an element of a tensor of queries x keys
  "score_tensor_is_16_bit",
  "drops_weights", -- some weights are zeroed after the softmax
  "needs_plain_tiles", -- a forward tile must be the queries of one head, with all of their keys
  "shares_keys", -- V is the start of K, and the kernel gets Q and K in two parts: those channels, and the rest
  "has_row_scales", -- each key's FP8 codes have scales, and its last channels may have 16 bits
  "skips_blocks", -- a tile leaves out the blocks that a mask function hides, so tiles differ in cost
  "walks_lists", -- a tile walks a list of blocks that an earlier launch made, and a block of keys may be short
  "has_wild_scores", -- any score may be infinite or NaN, and so may its derivative
  "learns_inputs", -- the sweep of queries adds each score's gradient to the tensors that a score function read
  "reads_early", -- finding a tile or preparing a block may read the caller's memory, so no launch may overlap another
  "needs_lse", -- the epilogue needs each row's LSE, even if the caller does not
}

local records = {
  { name = "packed", properties = { is_ragged = true } },
  { name = "cached", lacked_by = { "backward" }, properties = { is_ragged = true, gathers = true } },
  {
    name = "latent",
    lacked_by = { "backward", "decode" },
    check = function(v)
      if v.head_dim <= 256 or v.v_head_dim % 128 ~= 0 or v.v_head_dim > v.head_dim then
        return "latent needs a head_dim over 256, and a v_head_dim within it that is a multiple of 128"
      end
    end,
    properties = { shares_keys = true },
  },
  {
    name = "scaled_rows",
    implies = { "latent", "cached" },
    check = function(v)
      return (v.k_format.name ~= "e4m3" or v.head_dim % 64 ~= 0)
        and "scaled_rows needs k_dtype 'e4m3', and a head_dim that is a multiple of 64"
    end,
    properties = { has_row_scales = true },
    arguments = function(v, pointer)
      return {
        pointer("k_tail", "u16"),
        ("int coded_dim = %d - args.tail_dim"):format(v.head_dim),
        "u32 scale_reciprocal = 1024 / args.scale_block",
        "u32 scale_bytes = args.scale_bytes",
      }
    end,
  },
  {
    name = "indices",
    implies = { "cached" },
    check = function(v)
      local other = v.mask ~= "none" and "a mask" or v.packed and "packed" or v.holes and "holes"
      other = other or v.alibi and "alibi" or v.bias and "bias" or v.dropout and "dropout" or v.graph and "functions"
      return other and ("indices is not supported with %s"):format(other)
    end,
    registers = 4,
    headers = "features/indices.cuh",
    key_store = "ListedKeys",
    filter = "Listed<Where>",
    arguments = {
      "int* indices = args.indices",
      "i64 indices_pitch = args.indices_stride",
      ("u32 cache_slots = min(args.pages * args.page_size, %d)"):format(MOST_INT + 1),
    },
  },
  {
    name = "custom_mask",
    title = "a custom mask",
    field = "mask",
    is_on = function(v)
      return v.is_custom
    end,
    lacked_by = { "decode" },
    check = function(v)
      return v.is_ragged and ("mask '%s' is not supported with %s"):format(v.mask, v.packed and "packed" or "cached")
    end,
    registers = 14,
    properties = { gathers = true, needs_plain_tiles = true },
    filter = "CustomMask<Side, Where>",
    may_read = "is_seen(args, work, key)",
    arguments = {
      "int* mask = args.mask",
      "int* patterns = args.mask + plane_bytes",
      "i64 plane_words = plane_words",
      "i64 query_cells = query_cells",
      "i64 key_cells = key_cells",
      "i64 batch_planes = select(args.mask_batch > 1, args.mask_heads, 0)",
      "u32 plane_heads = heads / args.mask_heads",
    },
  },
  block_sparse,
  {
    name = "holes",
    registers = function(v)
      return v.quantises and 2 or 6
    end,
    properties = { gathers = true, clamps_keys = true },
    headers = "features/holes.cuh",
    filter = function(v)
      return v.pass == "forward" and "HolesInLanes<Where>" or "Holes<Where>"
    end,
    may_read = "is_valid(args, work, key)",
    arguments = { "u32* valid_keys = args.valid_keys", "i64 valid_keys_pitch = args.valid_keys_stride" },
  },
  {
    name = "positions",
    lacked_by = { "backward" },
    check = function(v)
      return v.mask ~= "window" and not v.alibi and "positions needs a window or alibi, whose distances they measure"
    end,
    registers = 10,
    properties = { clamps_keys = true, needs_diagonal = true },
    headers = function(v)
      return v.mask == "window" and "features/position_window.cuh" or "features/positions.cuh"
    end,
    filter = function(v)
      return v.mask == "window" and "PositionWindow<Where>" or nil
    end,
    arguments = function(v)
      local lines = { "int* positions = args.positions", "i64 positions_pitch = args.positions_stride" }
      if v.mask == "window" then
        local clamped = ("max(0 - %d, min(%%s, %d))"):format(MOST_INT, MOST_INT)
        lines[3] = "int most_lead = " .. clamped:format "window_left"
        lines[4] = ("int least_lead = 0 - select(window_right, %s, %d)"):format(clamped:format "window_right", MOST_INT)
      end
      return lines
    end,
  },
  {
    name = "tree",
    lacked_by = { "backward" },
    check = function(v)
      return v.mask ~= "causal" and v.mask ~= "window" and "tree needs mask 'causal' or 'window'"
    end,
    registers = 8,
    properties = { needs_diagonal = true },
    headers = "features/tree.cuh",
    filter = "Tree<Where>",
    arguments = { "u64* tree = args.tree", "i64 tree_pitch = args.tree_stride" },
  },
  functions.mask,
  {
    name = "soft_cap",
    registers = 10,
    headers = "features/soft_cap.cuh",
    modifier = "SoftCap",
    arguments = "float soft_cap = args.soft_cap",
  },
  {
    name = "alibi",
    is_additive = true,
    registers = 10,
    properties = { needs_diagonal = true },
    headers = "features/alibi.cuh",
    modifier = function(v)
      return ("Alibi<Where, %sLead<Where>>"):format(v.positions and "Position" or "Index")
    end,
    arguments = function(_, pointer)
      return pointer("slopes", "float")
    end,
  },
  functions.score,
  {
    name = "bias",
    check = function(v)
      return v.packed and "bias is not supported with packed"
    end,
    is_additive = true,
    registers = 30,
    properties = function(v)
      return { clamps_keys = true, reads_score_tensor = true, score_tensor_is_16_bit = not v.fp32_bias }
    end,
    headers = "features/bias.cuh",
    backward_headers = "features/bias_gradient.cuh",
    modifier = function(v)
      return ("Bias<Where, %s, Soft%s>"):format(v.fp32_bias and "float" or "u16", v.half.cuda)
    end,
    score_gradient_type = "LearnedBias",
    arguments = function(v, pointer)
      return {
        pointer("bias", v.fp32_bias and "float" or "u16"),
        ("int bias_has_pairs = args.bias.data %% %d == 0"):format(v.fp32_bias and 8 or 4)
          .. " and args.bias.batch_stride % 2 == 0 and args.bias.token_stride % 2 == 0"
          .. " and args.bias.head_stride % 2 == 0",
        v.pass == "backward" and pointer("d_bias", "float") or nil,
      }
    end,
    determinism = {
      "let shared_sums = (args.batch > 1 and args.d_bias.batch_stride == 0)"
        .. " or (args.q_len > 1 and args.d_bias.token_stride == 0) or (heads > 1 and args.d_bias.head_stride == 0)",
      "require deterministic, deterministic == 0 or args.d_bias.data == 0 or shared_sums == 0,"
        .. ' "d_bias must then not broadcast"',
    },
  },
  {
    name = "fp32_bias",
    check = function(v)
      return not v.bias and "fp32_bias needs bias"
    end,
    registers = 20,
  },
  {
    name = "sinks",
    properties = { needs_lse = true },
    forward_headers = "features/sinks.cuh",
    backward_headers = "features/sink_gradient.cuh",
    sink_type = "LearnedSink",
    arguments = function(v)
      return v.pass ~= "backward" and "float* sinks = args.sinks" or nil
    end,
    backward_step = { name = "sink_gradient", struct = "SinkArguments", part = "features/sink_gradient.launch.in" },
  },
  {
    name = "dropout",
    lacked_by = { "decode" },
    needs_16_bits = true,
    registers = 20,
    properties = { drops_weights = true, needs_plain_tiles = true },
    headers = "features/dropout.cuh",
    dropout_type = "RandomDropout",
    arguments = { "u64* dropout_seed = args.dropout_seed", "u32 dropout = args.dropout" },
  },
}

local features = { SWITCHES = {} }
for _, record in ipairs(records) do
  features.SWITCHES[#features.SWITCHES + 1] = not record.is_on and record.name or nil
end

-- The values that the given records have for one field, in order. A list counts as its items.
function features.collect(chosen, field, v, ...)
  local values = {}
  for _, record in ipairs(chosen) do
    local value = record[field]
    if type(value) == "function" then
      value = value(v, ...)
    end
    for _, item in ipairs(type(value) == "table" and (value[1] or not next(value)) and value or { value or nil }) do
      values[#values + 1] = item
    end
  end
  return values
end

-- Gives a problem the records that are on, as `features`, and what follows from them.
function features.complete(p)
  for _, field in ipairs(features.SWITCHES) do
    p[field] = p[field] or false
  end
  for _, record in ipairs(records) do
    for _, field in ipairs(p[record.name] and record.implies or {}) do
      p[field] = true
    end
  end
  p.features, p.scores_are_plain, p.scores_are_additive = {}, true, true
  for _, record in ipairs(records) do
    if record.is_on and record.is_on(p) or not record.is_on and p[record.name] then
      p.features[#p.features + 1] = record
      p.scores_are_plain = p.scores_are_plain and not record.modifier
      p.scores_are_additive = p.scores_are_additive and (not record.modifier or record.is_additive) or false
    end
  end
  local claimed = features.collect(p.features, "properties", p)
  for _, property in ipairs(PROPERTIES) do
    p[property] = false
    for _, properties in ipairs(claimed) do
      p[property] = p[property] or properties[property] or false
    end
  end
  -- The quantiser writes zeros for the keys that must not be read, so the attention kernel may then read them all.
  p.has_unread_keys = features.collect(p.features, "may_read", p)[1] ~= nil
  p.gathers = p.gathers and not p.quantises

  -- A window's lower bound takes registers too, and so does restoring the scores and the LSE of quantised inputs.
  p.lookup_registers = (p.is_ragged and 4 or 0) + (p.gathers and 6 or 0)
  p.window_registers = p.mask == "window" and 4 or 0
  p.feature_registers = p.lookup_registers + p.window_registers
  p.feature_registers = p.feature_registers + (p.quantises and (p.k_format.bits == 4 and 20 or 6) or 0)
  for _, registers in ipairs(features.collect(p.features, "registers", p)) do
    p.feature_registers = p.feature_registers + registers
  end
end

-- The title of the first of a problem's features that refuses narrow dtypes, or nil.
function features.needing_16_bits(p)
  for _, record in ipairs(p.features) do
    if record.needs_16_bits then
      return record.title or record.name
    end
  end
end

-- Returns why a problem's features do not go with its pass or with each other, or nothing.
function features.check(p)
  for _, record in ipairs(p.features) do
    if util.contains(record.lacked_by or {}, p.pass) then
      local what = record.field and ("%s '%s'"):format(record.field, p[record.field]) or record.name
      return ("%s is not supported in the %s pass"):format(what, p.pass)
    end
  end
  return features.collect(p.features, "check", p)[1]
end

return features
