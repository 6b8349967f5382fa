"""Who may do what: API keys with a scope, and the dashboard's sessions."""
