"""Groups of request fields that several dialects share."""
