"""How far a candidate's whole distribution is from a reference's, token by token."""
