-- MathML has no \tag, so an equation's number is set beside it.
function Math(math)
  if math.mathtype ~= "DisplayMath" then return nil end
  local number = math.text:match("\\tag{(%w+)}")
  math.text = math.text:gsub("\\tag{%w+}", "")
  local parts = { pandoc.Span({ math }, { class = "formula" }) }
  if number then table.insert(parts, pandoc.Span("(" .. number .. ")", { class = "number" })) end
  return pandoc.Span(parts, { class = "equation" })
end
