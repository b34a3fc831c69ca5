-- Arguments: a text that every reply must have, and a file of the requests that are sent in turn. That file has each
-- request's head and then its body after the id, and a form feed ends each of them.
local threads, requests, id, marker = {}, {}, 1000000, nil
wrong, example = 0, ""

function setup(thread) table.insert(threads, thread) end

function init(args)
  marker = args[1]
  for head, rest in io.open(args[2], "rb"):read("*a"):gmatch("(.-)\f(.-)\f") do
    table.insert(requests, {head, rest})
  end
end

function request()
  id = id + 1 -- An id may not repeat in a session.
  local parts = requests[id % #requests + 1]
  local body = '{"jsonrpc":"2.0","id":' .. id .. parts[2]
  return parts[1] .. "Content-Length: " .. #body .. "\r\n\r\n" .. body
end

function response(status, headers, body)
  if status ~= 200 or not body:find(marker, 1, true) or body:find('"isError":true', 1, true) then
    wrong, example = wrong + 1, status .. " " .. body:sub(1, 300):gsub("%s", " ")
  end
end

function done(summary, latency)
  local errors = summary.errors
  local failed = threads[1]:get("wrong") + errors.connect + errors.read + errors.write + errors.timeout
  print("figures", summary.requests, summary.duration, latency:percentile(99), failed, threads[1]:get("example"))
end
