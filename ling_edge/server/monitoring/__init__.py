"""What the server's owner can see of it: the log and the metrics. Neither ever holds a request's text."""
