"""What every kernel on rows of logits shares: how it is planned, how it scans a row, and what it writes."""
