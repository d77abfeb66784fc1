"""Reading, generating and storing games."""
