"""What ling-edge keeps on disk between runs: finding it, knowing whether it is in use, and deleting it."""
