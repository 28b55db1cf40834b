"""Files for running Baton in production. They are not part of the package."""
