"""What runs on the host: files and the command line."""
