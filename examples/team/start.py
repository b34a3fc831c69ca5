"""Serves app.yml on this machine, with stand-ins for the sign-on and the ticket system.

    python examples/team/start.py [PORT]

It needs the extras `auth` and `metrics`. Edit app.yml while it runs: it is reloaded.
"""

import multiprocessing
import os
import secrets
import socket
import sys
from pathlib import Path

from stand_ins import stand_ins

from aifei.cli import main

TOUR = """\
Connect a client to {base}/mcp, and sign on as ada, who may write, or bob, who may not. From a terminal:
  aifei login {base}/mcp && aifei call {base}/mcp tickets_list
{base}/account takes each person's key for the tickets, such as key-of-ada.
{base}/admin is for ops, who can also run: aifei admin {base}/mcp status
The token of the CI is {CI_TOKEN}, and that for {base}/metrics is {SCRAPE_TOKEN}.
A service gets its JWT with: curl -d grant_type=client_credentials {SSO_URL}/token
"""


def serve_stand_ins(sock, url, base):
    stand_ins(url, base).run_http(sock=sock)


if __name__ == "__main__":
    port = sys.argv[1] if sys.argv[1:] else "8000"
    base = f"http://127.0.0.1:{port}"
    with socket.create_server(("127.0.0.1", 0)) as sock:
        url = f"http://127.0.0.1:{sock.getsockname()[1]}"
        multiprocessing.Process(target=serve_stand_ins, args=(sock, url, base), daemon=True).start()
    os.environ.update(BASE_URL=base, TICKETS_URL=url, SSO_URL=url, SSO_CLIENT_ID="gateway")
    os.environ.update(SSO_CLIENT_SECRET="only for this example", STORE_SECRET="also only for this example")
    os.environ.update(CI_TOKEN=secrets.token_hex(16), SCRAPE_TOKEN=secrets.token_hex(16))
    print(TOUR.format(base=base, **os.environ), file=sys.stderr)
    sys.argv[1:] = "serve", str(Path(__file__).with_name("app.yml")), "--port", port, "--reload"
    main()
