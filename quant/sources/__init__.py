"""Where checkpoints come from: folders, the hub, their shards and the publisher's releases."""
