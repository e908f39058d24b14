"""The bodies of requests: their fields, and their translation into the one form that the model takes."""
