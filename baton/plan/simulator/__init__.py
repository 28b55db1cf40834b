"""A cluster in virtual time, with the real dispatcher and the real schedulers."""
