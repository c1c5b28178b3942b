-- Translates a descriptor's expressions to C++, in which the type Int of host.cuh.in gives them the same meaning.
local expression = {}

local OR, AND, COMPARISON, SUM, PRODUCT, OPERAND = 1, 2, 3, 4, 5, 6
local PRECEDENCE = { ["or"] = OR, ["and"] = AND, ["+"] = SUM, ["-"] = SUM }
for token in ("* / %"):gmatch "%S+" do
  PRECEDENCE[token] = PRODUCT
end
for token in ("== != <= >= < >"):gmatch "%S+" do
  PRECEDENCE[token] = COMPARISON
end

-- A Line holds the tokens of one statement, which the runtime's parser has already accepted.
local Line = {}
Line.__index = Line

function expression.line(text)
  local line, at = setmetatable({ next = 1 }, Line), 1
  while text:find("%S", at) do
    at = text:find("%S", at)
    if text:sub(at, at) == "#" then
      line.comment = text:sub(at + 1)
      break
    end
    line[#line + 1] = text:match('^%b""', at) or text:match("^[%w_.]+", at) or text:match("^.=?", at):match "^[=!<>]="
      or text:sub(at, at)
    at = at + #line[#line]
  end
  return line
end

function Line:peek()
  return self[self.next]
end

function Line:take()
  self.next = self.next + 1
  return self[self.next - 1]
end

-- Takes the next token if it is this one.
function Line:skip(token)
  return self:peek() == token and self:take()
end

local parse

local function parse_operand(line, spell)
  local token = line:take()
  if token == "(" then
    local inner = parse(line, spell, OR)
    line:take()
    return { text = "(" .. inner.text .. ")", precedence = OPERAND, is_plain = inner.is_plain }
  elseif token:find "^%d" then
    return { text = tostring(tonumber(token)), precedence = OPERAND, is_plain = true }
  elseif line:skip "(" then
    local operands = {}
    repeat
      operands[#operands + 1] = parse(line, spell, OR).text
    until line:take() == ")"
    return { text = ("%s(%s)"):format(token, table.concat(operands, ", ")), precedence = OPERAND }
  end
  local text, is_plain = spell(token)
  return { text = text, precedence = OPERAND, is_plain = is_plain }
end

-- C++ ranks == below <, and compilers warn of an `and` within an `or`, so such operands get parentheses.
local function operand_text(operand, precedence)
  local is_unclear = (precedence == COMPARISON and operand.precedence == COMPARISON)
    or (precedence == OR and operand.precedence == AND)
  return is_unclear and "(" .. operand.text .. ")" or operand.text
end

-- A value is plain if its C++ type is a built-in integer. Two of those would multiply in 32 bits, and might overflow.
function parse(line, spell, lowest)
  local left = parse_operand(line, spell)
  while (PRECEDENCE[line:peek()] or 0) >= lowest do
    local operator = line:take()
    local precedence = PRECEDENCE[operator]
    local right = parse(line, spell, precedence + 1)
    local first = left.is_plain and right.is_plain and ("Int{%s}"):format(left.text) or operand_text(left, precedence)
    left = { text = ("%s %s %s"):format(first, operator, operand_text(right, precedence)), precedence = precedence }
  end
  return left
end

-- Takes an expression, and the comma after it if there is one, and returns its C++. `spell(name)` returns the C++ for
-- a name, and whether that is a built-in integer.
function Line:expression(spell)
  local text = parse(self, spell, OR).text
  self:skip ","
  return text
end

return expression
