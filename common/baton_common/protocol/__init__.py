"""The messages that Baton's processes exchange, and the values that all of them must compute alike."""
