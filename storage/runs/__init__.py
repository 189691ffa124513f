"""What runs leave behind, and how commands read it."""
