"""Tables of another classifier's answers."""
