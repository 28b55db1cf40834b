"""Input files and terminal output of the client commands: chat, generate, status, bench and plan."""
