"""The broker, which authorizes tool calls: policy, grants, logins, credentials and admission."""
