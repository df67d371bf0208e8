"""The server's side of the panel and of the status lines on our nodes."""
