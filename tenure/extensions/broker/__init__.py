"""Who may do what: the policy, logins, credentials and the one admission point."""
