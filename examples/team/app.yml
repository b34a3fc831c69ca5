# A company's one endpoint: single sign-on, each person's own keys, and a page for the admin. It needs npx and uvx.
#
#   python examples/team/start.py
#
# That serves this file with stand-ins for the sign-on and the ticket system. With real ones, set the variables below and
# run `aifei serve app.yml --port 8000 --reload`. The audit log and the memories go to the current folder.
ai:
  mcp:
    servers:
      tickets:
        openapi: tickets.yaml
        baseUrl: ${TICKETS_URL}
        credentials: {key: "${user.secrets.tickets}"}  # Each person enters theirs at /account.
        tools:
          "hint:writes": {scopes: [write]}  # Everyone reads, and writes need `write`.
      handbook:
        command: [npx, -y, "@modelcontextprotocol/server-filesystem", handbook]
        shared: true  # It keeps nothing about a user, so one child serves all.
        allow: [list_directory, read_text_file, write_file]
        tools:
          list_directory: {name: pages, description: List the pages of the team's handbook., fixed: {path: .}}
          write_file: {scopes: [write], rateLimit: 10/minute}
      memory:
        command: [npx, -y, "@modelcontextprotocol/server-memory"]
        env: {MEMORY_FILE_PATH: "${workspaceFolder}/memory-${user.id}.jsonl"}  # Each user has a child and a file.
        allow: [create_entities, read_graph]
      time:
        command: [uvx, mcp-server-time]
        shared: true
        scopes: [travel]
    server:
      name: team
      baseUrl: ${BASE_URL}
      expose: [tickets, handbook, memory, time]
      timeout: 60
      audit: ${workspaceFolder}/audit.jsonl
      metrics: true
      auth:
        login:  # People sign on, and get the scopes of their groups.
          provider: ${SSO_URL}
          clientId: ${SSO_CLIENT_ID}
          clientSecret: ${SSO_CLIENT_SECRET}
          secret: ${STORE_SECRET}  # Encrypts logins and keys, so that they outlast a new client secret.
          allow:
            "group:staff": [read]
            "group:dev": [write, travel]
            "group:ops": ["aifei:admin"]
        issuer: ${SSO_URL}  # Services bring a JWT from the same sign-on.
        audience: ${BASE_URL}/mcp
        groups: {dev: [write, travel]}
        users:  # Scripts have fixed tokens.
          ci: {token: "${CI_TOKEN}", scopes: [write]}
          prometheus: {token: "${SCRAPE_TOKEN}", scopes: ["aifei:metrics"]}
