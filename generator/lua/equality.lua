-- Lets the tracer see a spec's `==` and `~=`. Lua asks a table's metamethod only if the other side is a table too, so
-- `x == 0` would be silently false for a traced x.
--
-- The spec's text is rewritten so that `a == b` becomes `a |__eq| b`. Lua always asks about `|`, which binds just more
-- tightly than a comparison, and so takes the same operands. The exceptions, `a == b | c` and `a < b == c`, then raise.
local equality = {}

local MARKS = { ["=="] = "|__eq|", ["~="] = "|__ne|" }

-- Returns where the string or comment that begins at `at` ends, or nil if none begins there.
local function end_of_quoted(text, at)
  local level = text:match("^%-%-%[(=*)%[", at) or text:match("^%[(=*)%[", at)
  if level then
    return select(2, text:find("]" .. level .. "]", at, true)) or #text
  elseif text:find("^%-%-", at) then
    return text:find("[\r\n]", at) or #text
  end
  local quote = text:match("^['\"]", at)
  while quote do
    at = text:find("[\\" .. quote .. "]", at + 1) or #text
    if text:sub(at, at) ~= "\\" or at == #text then
      return at
    end
    at = at + 1
  end
end

function equality.rewrite(text)
  local pieces, from = {}, 1
  while true do
    local at = text:find("[-['\"=~]", from)
    if not at then
      return table.concat(pieces) .. text:sub(from)
    end
    local mark = MARKS[text:sub(at, at + 1)]
    local last = mark and at + 1 or end_of_quoted(text, at) or at
    pieces[#pieces + 1], from = mark and text:sub(from, at - 1) .. mark or text:sub(from, last), last + 1
  end
end

-- A mark is `__eq` or `__ne`, or one of them with its left side. Its state is kept here, out of a spec's reach.
local Mark, states = {}, setmetatable({}, { __mode = "k" })

local function mark(state)
  local made = setmetatable({}, Mark)
  states[made] = state
  return made
end

function equality.is_mark(value)
  return states[value] ~= nil
end

-- Evaluates `a | b`, where one of them is a mark.
function equality.step(a, b)
  local left, right = states[a], states[b]
  if right then
    return mark { are_equal = right.are_equal, wanted = right.wanted, side = a }
  end
  return left.are_equal(left.side, b) == left.wanted
end

-- Returns the globals that a rewritten spec needs. `are_equal` decides each comparison, and `entry` wraps a metamethod.
function equality.globals(are_equal, entry)
  Mark.__bor = entry(equality.step)
  return { __eq = mark { are_equal = are_equal, wanted = true }, __ne = mark { are_equal = are_equal, wanted = false } }
end

return equality
