"""Which sequence has which slot and pages, and the earlier states that are kept in RAM and on disk."""
