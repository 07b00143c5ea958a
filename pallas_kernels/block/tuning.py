"""The thresholds with which a call's launches are planned. They change its time, and never a result."""

# Spreading rows over blocks.
MOST_LARGE_TEAMS = 6  # Clusters of 16 that can count on a processor group each.
CLUSTERS_FILL = 0.85  # The share of multiprocessors that clusters can count on, since none spans two processor groups.
LATENCY_BOUND = 16 * 1024  # Tokens for each multiprocessor, up to which a call waits for latency and not bandwidth.
BYTES_PER_TOKEN = 1.5  # Of shared memory, with which the summaries of two blocks fit one multiprocessor.
SCANNERS = 4  # Blocks for each multiprocessor, in a launch that only scans.

# Choosing among kernels. The last two count the logits in a call, for each multiprocessor.
UNFILTERED_WIDTHS = range(2**14, 2**19 + 1)  # Of the rows that are raced as they arrive, if they have no filter.
IN_PARTS_UP_TO = 4096  # Such rows are cut into parts for the whole card.
SEQUENTIAL_FROM = 40_000  # A request's drafts are verified one after another.
