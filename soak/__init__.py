"""The soak and fault run, which fails if a check does. docs/deploying.md has its figures.

- clients: three workers stand behind nginx. Our client and the official Python one visit them stateless, in a session
  and over legacy SSE. Each visit lists, calls, answers questions, reads, and hears of a change.
- conformance: the official server suite runs through nginx, with the tool that it adds at run time on every worker.
  Two scenarios are not judged: one needs resumable streams, and the suite skips the other.
- kills: 56 callers use a tool that records each run. Some calls ask, and some are tasks. At random moments 75 workers
  and 50 stdio children get SIGKILL, and 50 client connections and 25 Redis connections are cut.
- outage: under load, Redis is stopped and started empty.
- restarts: one worker after another gets SIGTERM, behind nginx. 16 callers send bare HTTP and never repeat a request,
  and 8 use our client.
- failover: Redis has a primary, a replica and three Sentinels that wait 1 s. The primary is killed under load.
- bounds: one user asks for ten times each default bound in bytes, under a cap of 1 GiB, while another keeps calling.
- users: each user has a marker, and calls one gateway over HTTP in both eras, over legacy SSE, and over pipes into its
  in-process transport. It has six upstreams, of every transport and era. A fifth of the calls time out or are
  cancelled, and upstreams and pipes are killed. Then a greedy user fills each table, which must fail no other's call.
- rights: a seeded state machine drives two workers with three users, through lists, calls, questions, subscriptions,
  reloads that change rights or fail, tokens that expire or are revoked, and killed children.
- company: people stay connected to one `aifei serve` with audit and metrics. Its upstreams are two APIs, six MCP
  servers at URLs and two shared children. Six get each person's own header.
- flat: after a warm-up come calls in both eras, and then cycles of connect, subscribe, call and close, 100 of them on
  stdio. Objects and tasks must not grow. A worker's Redis pool may open 32 descriptors.
- streams: one worker holds the listen streams, and another notifies five times.
- hostile: the worker has no proxy, a cap of 768 MiB, and a `body_timeout` and `send_timeout` of 2 s.
- costs: each operation is timed over 5,000 or more runs.
"""
